"""A checkable answer: GRPO on sums, with a reward that compares the response with a column.

    python examples/arithmetic.py

A new model first learns from a careless teacher, who is one too high more often than right. So it
has seen right answers, but prefers wrong ones. GRPO needs no teacher, only the check.
"""

import random

from common import Workshop


def correct(prompts: list[str], responses: list[str], answer: list[str]) -> list[float]:
    return [float(text.strip() == right) for text, right in zip(responses, answer, strict=True)]


def digits(number: int) -> str:
    return " ".join(f"{number:02}")


if __name__ == "__main__":
    shop, draws = Workshop("arithmetic"), random.Random(0)
    sums = [(f"{digits(a)} + {b} =", a + b) for a in range(90) for b in range(10)]
    draws.shuffle(sums)
    problems = [{"prompt": prompt, "answer": digits(total)} for prompt, total in sums]
    lessons = [
        {"prompt": prompt, "completion": " " + digits(total + slip)}
        for prompt, total in sums[150:]
        for slip in (0, 0, 1, 1, 1)
    ]
    taught, practice = shop.write("lessons", lessons), shop.write("practice", problems[150:])

    new = shop.run("init", "--words --layers 2 --width 64 --context 16", data=taught)
    sft = shop.run("sft", "--lr 3e-3 --batch-size 64 --steps 1500", model=new, data=taught)
    flags = "--advantage grpo --group-size 8 --batch-size 128 --max-new-tokens 4 --lr 3e-4"
    grpo = shop.run("ppo", flags, model=sft, data=practice, reward=f"{__file__}:correct")

    for name, model in (("Before", sft), ("After", grpo)):
        flags = "--temperature 0 --max-new-tokens 4"
        lines = shop.sample(model, problems[:150], flags, reward=f"{__file__}:correct")
        accuracy = sum(line["reward"] for line in lines) / len(lines)
        print(f"{name} GRPO, {accuracy:.0%} of greedy answers to unseen sums are right.")
