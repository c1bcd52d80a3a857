"""RLHF from nothing, offline: a tokenizer, a small GPT, a reward model and PPO, on DNA.

    python examples/dna.py [GENOME.fa]

A token is a word of four bases. A continuation fits its prompt if both are rich in G and C, or both
are poor in them. The reward model learns that from pairs, and PPO sees only the reward model.
"""

import random
import sys
from argparse import ArgumentParser
from pathlib import Path

from common import Workshop

WORDS = 6  # in a prompt, and in a continuation
draws = random.Random(0)


def genome(fasta: Path | None) -> str:
    if fasta:
        if not fasta.is_file():
            sys.exit(__doc__)
        lines = fasta.read_text().upper().splitlines()
        return "".join(base for line in lines if line[:1] != ">" for base in line if base in "ACGT")
    regions = [draws.choice([(3, 2, 2, 3), (2, 3, 3, 2)]) for _ in range(2000)]
    return "".join("".join(draws.choices("ACGT", weights, k=25)) for weights in regions)


def stretch(bases: str, words: int) -> str:
    start = draws.randrange(len(bases) - 4 * words)
    return "".join(" " + bases[i : i + 4] for i in range(start, start + 4 * words, 4))


def lean(text: str) -> int:
    return sum(map(text.count, "GC")) - sum(map(text.count, "AT"))


def fits(prompt: str, continuation: str) -> bool:
    return lean(prompt) * lean(continuation) > 0 and len(continuation.split()) == WORDS


def prompts(bases: str, count: int) -> list[dict]:
    """Only those that lean clearly one way."""
    stretches = (stretch(bases, WORDS) for _ in range(count))
    return [{"prompt": text} for text in stretches if abs(lean(text)) >= 4]


def pairs(bases: str, count: int) -> list[dict]:
    rows = []
    for row in prompts(bases, count):
        # With as many rich prompts as poor, G and C alone would say nothing of the winner, and
        # the reward model would have no first clue to learn.
        if lean(row["prompt"]) < 0 and draws.random() < 0.5:
            continue
        # A reward model that never saw a short continuation could be fooled by one.
        short = draws.random() < 0.1
        good = stretch(bases, WORDS)
        bad = stretch(bases, draws.randrange(WORDS) if short else WORDS)
        if fits(row["prompt"], good) and not fits(row["prompt"], bad):
            rows.append(row | {"chosen": good, "rejected": bad})
    return rows


if __name__ == "__main__":
    parser = ArgumentParser()
    parser.add_argument("fasta", nargs="?", type=Path, help="a genome (default: a made-up one)")
    shop = Workshop("dna", parser)
    bases = genome(shop.args.fasta)
    seen, unseen = bases[: -len(bases) // 10], bases[-len(bases) // 10 :]
    texts = shop.write("texts", [{"text": stretch(seen, 3 * WORDS)} for _ in range(4000)])
    ranked, tests = shop.write("pairs", pairs(seen, 120_000)), prompts(unseen, 1000)
    # As many of each kind, or always writing what suits the commoner would be an easy way out.
    by_lean = sorted(prompts(seen, 20_000), key=lambda row: lean(row["prompt"]))
    practice = shop.write("prompts", by_lean[:3000] + by_lean[-3000:])

    new = shop.run("init", "--words --layers 2 --width 64 --context 32", data=texts)
    sft = shop.run("sft", "--lr 1e-3 --batch-size 64 --epochs 3", model=new, data=texts)
    rm = shop.run("rm", "--lr 1e-3 --batch-size 64 --epochs 2", model=sft, data=ranked)
    flags = f"--max-new-tokens {WORDS} --lr 1e-3 --batch-size 128 --kl-target 3 --steps 200"
    ppo = shop.run("ppo", flags, model=sft, data=practice, reward=rm, critic=rm)

    for name, model in (("Before", sft), ("After", ppo)):
        lines = shop.sample(model, tests, f"--max-new-tokens {WORDS}")
        share = sum(fits(line["prompt"], line["response"]) for line in lines) / len(lines)
        print(f"{name} PPO, {share:.0%} of continuations of unseen prompts fit.")
