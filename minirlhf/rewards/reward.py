"""Reward specs -> one checked reward."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirlhf import distributed
from minirlhf.console import UserError
from minirlhf.rewards.function import FunctionScorer
from minirlhf.rewards.models import ModelScorer
from minirlhf.rewards.sample import Sample, Scorer
from minirlhf.runtime import Runtime

FUNCTION = re.compile(r"(.*\.py)(?::(.*))?")


class Reward:
    def __init__(self, spec: str, runtime: Runtime) -> None:
        self.spec, self.scorer = spec, load_scorer(spec, runtime)

    def __call__(self, samples: Sequence[Sample]) -> Tensor:
        """[samples] scores in float64, so that a large offset loses no digits."""

        def work(mine: list[int]) -> list[float]:
            some = [samples[n] for n in mine]
            return checked(self.scorer(some), some, self.spec)

        costs = [len(sample.response) + 1 for sample in samples]
        return torch.tensor(distributed.share(work, costs), dtype=torch.float64)


def load_scorer(spec: str, runtime: Runtime) -> Scorer:
    if match := FUNCTION.fullmatch(spec):
        return FunctionScorer(match[1], match[2] or "")
    return ModelScorer(*parse_model_spec(spec), runtime)


def parse_model_spec(spec: str) -> tuple[str, str | None, bool]:
    """MODEL[:LABEL][:pair] -> its three parts. A folder's own name may hold a colon."""
    name, label = spec.removesuffix(":pair"), None
    if ":" in name and not Path(name).is_dir():
        name, _, label = name.rpartition(":")
    return name, label, spec.endswith(":pair")


def checked(result: Any, samples: Sequence[Sample], name: str) -> list[float]:
    """One finite number for each sample. A score is never made up."""
    try:
        scores = np.asarray(result.tolist() if isinstance(result, Tensor) else result)
    except (TypeError, ValueError, RuntimeError):
        scores = np.asarray(None)
    if scores.dtype.kind not in "biuf" or scores.ndim == 0:
        raise UserError(f"the reward {name} must return a list of numbers, not {repr(result)[:80]}")
    if not scores.size == len(scores) == len(samples):
        raise UserError(f"the reward {name} gave {scores.size} scores for {len(samples)} responses")
    values: list[float] = scores.astype(float).ravel().tolist()
    for value, sample in zip(values, samples, strict=True):
        if not np.isfinite(value):
            what = "NaN" if np.isnan(value) else value
            raise UserError(f"the reward {name} gave {what} for {sample.response[:80]!r}")
    return values
