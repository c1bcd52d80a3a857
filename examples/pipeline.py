"""The whole recipe on a CPU: SFT, then a reward model and PPO, and DPO as the shortcut.

    python examples/pipeline.py [FOLDER]

distilgpt2 learns to answer requests from examples of which half are curt. Preferences for the kind
ones then teach it manners, in both ways. The script makes up its own data.
"""

import json
import random
import sys
import time
from pathlib import Path

from minirlhf.commands import main

BASE = "distilbert/distilgpt2"
THINGS = """bike essay garden laptop soup tax guitar roof resume puzzle poem budget printer tent
kitchen website speech boat camera jacket cake lamp fence report piano map clock song""".split()
REQUESTS = ["Can you help with my {}?", "I am stuck on my {}.", "Could you look at my {}?"]
KIND = ["Of course!", "Gladly.", "Happy to help!", "Sure thing."]
OFFERS = ["Tell me about your {}.", "Let us start on the {}.", "Show me the {}, please."]
CURT = ["No.", "Not again.", "Go away.", "Who cares?"]
REFUSALS = ["Fix the {} yourself.", "Your {} is not my problem.", "Forget the {}."]


def write_data(folder: Path) -> None:
    draws = random.Random(0)
    answers, pairs = [], []
    for _ in range(320):
        thing = draws.choice(THINGS)
        question = {"instruction": draws.choice(REQUESTS).format(thing)}
        kind = f"{draws.choice(KIND)} {draws.choice(OFFERS).format(thing)}"
        curt = f"{draws.choice(CURT)} {draws.choice(REFUSALS).format(thing)}"
        answers.append(question | {"output": draws.choice([kind, curt])})
        pairs.append(question | {"chosen": kind, "rejected": curt})
    for name, rows in (("answers", answers), ("pairs", pairs[:160])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else time.strftime("runs/pipeline-%Y%m%d-%H%M%S"))
    folder.mkdir(parents=True)
    write_data(folder)
    answers, pairs = (str(folder / f"{name}.jsonl") for name in ("answers", "pairs"))
    sft, rm, ppo, dpo = (str(folder / name / "model") for name in ("sft", "rm", "ppo", "dpo"))

    def train(command: str, model: str, data: str, *flags: str) -> None:
        main([command, "--model", model, "--data", data, "--out", str(folder / command), *flags])

    train("sft", BASE, answers, "--lr", "2e-4")
    train("rm", sft, pairs)
    train("ppo", sft, pairs, "--reward", rm, "--steps", "10", "--batch-size", "16", "--lr", "2e-5")
    train("dpo", sft, pairs)

    unseen = [request.format(thing) for request in REQUESTS for thing in ("violin", "homework")]
    flags = ["--chat", "--reward", rm, "--max-new-tokens", "16"]
    main(["sample", "--model", BASE, sft, ppo, dpo, "--prompt", *unseen, *flags])
