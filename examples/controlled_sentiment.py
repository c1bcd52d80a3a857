"""One model, two moods: distilgpt2 learns to write the kind of review that a tag asks for.

    python examples/controlled_sentiment.py

The reward is a function. It signs a classifier's score with the `sign` column of the prompt's row.
"""

from functools import cache
from pathlib import Path

from common import Workshop

from minirlhf.common.hub import OPENINGS
from minirlhf.common.settings import SENTIMENT, Settings
from minirlhf.pretrained.loader import Loader
from minirlhf.rewards import Reward, Sample

MODEL = "distilbert/distilgpt2"
TAGS = {"Positive review:": 1, "Negative review:": -1}


@cache
def classifier() -> Reward:
    return Reward(SENTIMENT, Loader(Settings(precision="fp32")), shared=False)


def follows(
    prompts: list[str], responses: list[str], opening: list[str], sign: list[int]
) -> list[float]:
    """The classifier doesn't see the tag, which would sway it."""
    scores = classifier()(list(map(Sample, opening, responses, strict=True))).tolist()
    return [way * score for way, score in zip(sign, scores, strict=True)]


def tagged(openings: list[str]) -> list[dict]:
    return [
        {"prompt": f"{tag} {text}", "opening": text, "sign": sign}
        for text in openings
        for tag, sign in TAGS.items()
    ]


if __name__ == "__main__":
    shop, reward = Workshop("sentiment"), f"{__file__}:follows"
    openings = [text for text in Path(OPENINGS).read_text().splitlines() if len(text.split()) <= 3]
    unseen = openings[::5]
    data = shop.write("prompts", tagged([text for text in openings if text not in unseen]))

    flags = (
        "--advantage rloo --max-new-tokens 12 --steps 70 --lr 1.5e-4 --kl-target 10 --kl-coef 0.03"
    )
    tuned = shop.run(
        "ppo", f"{flags} --eval-fraction 0 --ema-decay 0", model=MODEL, data=data, reward=reward
    )

    for name, model in (("Before", MODEL), ("After", tuned)):
        lines = shop.sample(model, tagged(unseen), "--max-new-tokens 12", reward=reward)
        share = sum(line["reward"] > 0 for line in lines) / len(lines)
        words = sum(len(line["response"].split()) for line in lines) / len(lines)
        print(f"{name}, {share:.0%} of unseen openings follow their tag, in {words:.1f} words.")
    for line in lines[:6]:
        print(ascii(line["prompt"] + line["response"]))
