"""The whole recipe on a CPU: SFT, then a reward model and PPO, and DPO as the shortcut.

    python examples/pipeline.py

distilgpt2 learns to answer requests from examples of which half are curt. Preferences for the kind
ones then teach it manners, in both ways. The script makes up its own data.
"""

import random

from common import Workshop

from minirlhf.commands import main

BASE = "distilbert/distilgpt2"
THINGS = """bike essay garden laptop soup tax guitar roof resume puzzle poem budget printer tent
kitchen website speech boat camera jacket cake lamp fence report piano map clock song""".split()
REQUESTS = ["Can you help with my {}?", "I am stuck on my {}.", "Could you look at my {}?"]
KIND = ["Of course!", "Gladly.", "Happy to help!", "Sure thing."]
OFFERS = ["Tell me about your {}.", "Let us start on the {}.", "Show me the {}, please."]
CURT = ["No.", "Not again.", "Go away.", "Who cares?"]
REFUSALS = ["Fix the {} yourself.", "Your {} is not my problem.", "Forget the {}."]


def make_data() -> tuple[list[dict], list[dict]]:
    draws = random.Random(0)
    answers, pairs = [], []
    for _ in range(320):
        thing = draws.choice(THINGS)
        question = {"instruction": draws.choice(REQUESTS).format(thing)}
        kind = f"{draws.choice(KIND)} {draws.choice(OFFERS).format(thing)}"
        curt = f"{draws.choice(CURT)} {draws.choice(REFUSALS).format(thing)}"
        answers.append(question | {"output": draws.choice([kind, curt])})
        pairs.append(question | {"chosen": kind, "rejected": curt})
    return answers, pairs[:160]


if __name__ == "__main__":
    shop = Workshop("pipeline")
    answers, pairs = map(shop.write, ("answers", "pairs"), make_data(), strict=True)

    sft = shop.run("sft", "--lr 2e-4", model=BASE, data=answers)
    rm = shop.run("rm", "--lr 3e-4 --batch-size 8", model=sft, data=pairs)
    ppo = shop.run("ppo", "--steps 10 --batch-size 16 --lr 2e-5", model=sft, data=pairs, reward=rm)
    dpo = shop.run("dpo", model=sft, data=pairs)

    unseen = [request.format(thing) for request in REQUESTS for thing in ("violin", "homework")]
    flags = ["--chat", "--reward", str(rm), "--max-new-tokens", "16"]
    main(["sample", "--model", BASE, *map(str, (sft, ppo, dpo)), "--prompt", *unseen, *flags])
