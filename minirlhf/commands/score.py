"""Score responses, a line of JSON each; or, given preference pairs, measure a reward's accuracy.

minirlhf score --reward runs/rm/model --data pairs.jsonl
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from minirlhf import losses
from minirlhf.console import UserError, progress
from minirlhf.data.dataset import report
from minirlhf.data.records import read_records
from minirlhf.flags import REQUIRED, RewardSettings, flag, parse
from minirlhf.rewards import Reward, Sample
from minirlhf.runtime import Runtime

CHUNK = 256


@dataclass(kw_only=True)
class Config(RewardSettings):
    data: list[str] = flag(REQUIRED, "files of prompts with a response, or of pairs")
    columns: list[str] = flag([], "other column names, as in prompt=question response=answer")


def main(argv: Sequence[str]) -> None:
    cfg = parse(Config, argv, __doc__, "minirlhf score")
    runtime = Runtime(cfg)
    notes: Counter[str] = Counter()
    records = list(read_records(cfg.data, "any", cfg.columns, notes))
    report(cfg.data, len(records), notes)
    if notes and len(records[0].responses) == 1:  # the scores would not line up with the rows
        list(read_records(cfg.data, "any", cfg.columns))  # so stop at the first, and name it
    if len({len(record.responses) for record in records}) > 1:
        raise UserError("some rows are pairs and some have one response: score them separately")
    pairs = len(records[0].responses) == 2

    reward = Reward(cfg.reward, runtime, cfg)
    samples = [Sample(r.prompt, text, r.columns) for r in records for text in r.responses]
    scores: list[float] = []
    with progress(len(samples), "response") as bar:
        for start in range(0, len(samples), CHUNK):
            parts = {
                k: v.tolist() for k, v in reward.start(samples[start : start + CHUNK])().items()
            }
            scores += parts["reward"]
            bar.update(len(parts["reward"]))
            if not pairs:
                for line in zip(*parts.values(), strict=True):
                    print(json.dumps(dict(zip(parts, line, strict=True))))
    if pairs:
        chosen, rejected = torch.tensor(scores, dtype=torch.float64).view(-1, 2).unbind(-1)
        lengths = torch.tensor([len(sample.response) for sample in samples]).view(-1, 2)
        summary = {
            "accuracy": losses.wins(chosen, rejected).mean().item(),
            "length_accuracy": losses.wins(*lengths.double().unbind(-1)).mean().item(),
            "margin": (chosen - rejected).mean().item(),
            "pairs": len(records),
        }
        print(json.dumps(summary))
