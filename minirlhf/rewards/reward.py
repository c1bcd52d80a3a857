"""Reward specs -> one checked reward."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minirlhf import distributed
from minirlhf.common.console import UserError, say
from minirlhf.common.settings import RewardSettings
from minirlhf.pretrained.loader import Loader
from minirlhf.rewards.function import FunctionScorer
from minirlhf.rewards.judge import JudgeScorer
from minirlhf.rewards.models import ModelScorer
from minirlhf.rewards.remote import InferenceScorer, OpenRLHFScorer, RemoteScorer
from minirlhf.rewards.sample import Sample, Scorer, checked

FUNCTION = re.compile(r"(.*\.py)(?::(.*))?")
SERVER = ("http://", "https://")
NO_SCHEME = re.compile(r"[\w.-]+:\d+/")


class Reward:
    """The weighted sum of one or more specs' scores.

    With `shared`, every process must call it with the same samples, and each scores a part.
    Inside a reward function, where processes have different samples, turn that off.
    """

    def __init__(
        self,
        specs: str | Sequence[str],
        loader: Loader,
        options: RewardSettings | None = None,
        shared: bool = True,
    ) -> None:
        self.specs = [specs] if isinstance(specs, str) else list(specs)
        options = options or RewardSettings(reward=self.specs)
        self.weights = torch.tensor(
            options.reward_weights or [1] * len(self.specs), dtype=torch.float64
        )
        loader = loader if shared else loader.unsharded()
        self.scorers = [load_scorer(spec, loader, options) for spec in self.specs]
        self.shared, self.waiting = shared, ThreadPoolExecutor()
        for spec, scorer in zip(self.specs, self.scorers, strict=True):
            scorer.spec = spec
            if scorer.doubt:
                say(f"Warning: the reward model {spec} {scorer.doubt}")
        self.learned = any(scorer.learned for scorer in self.scorers)
        self.log_odds = len(self.specs) == 1 and self.scorers[0].log_odds

    def __call__(self, samples: Sequence[Sample]) -> Tensor:
        """[samples] scores in float64, so that a large offset loses no digits."""
        return self.start(samples)()["reward"]

    def tell_cuts(self) -> None:
        for scorer in self.scorers:
            scorer.tell_cuts()

    def start(self, samples: Sequence[Sample]) -> Callable[[], dict[str, Tensor]]:
        """Ask any servers now, and return a function that waits for them and does the rest.

        It gives "reward" and, if there are several specs, each one's own as "reward_1" and so on.
        """
        costs = [len(sample.response) + 1 for sample in samples]
        numbers = distributed.my_share(costs) if self.shared else range(len(samples))
        mine = [samples[n] for n in numbers]

        def begin(scorer: Scorer) -> Callable[[], Any]:
            if isinstance(scorer, RemoteScorer):
                return self.waiting.submit(scorer, mine).result
            if scorer.sharded:  # now, while no process has failed or found that it has no share
                scores = checked(scorer(samples), samples, scorer.spec)
                return lambda: [scores[n] for n in numbers]
            return partial(scorer, mine)

        try:
            jobs = list(map(begin, self.scorers))
        except UserError as error:
            raise UserError(str(error), everywhere=True) from None

        def work(_: list[int]) -> list[Any]:
            """Each sample's scores or, in their place, the error, which all processes must see."""
            try:
                named = zip(jobs, self.specs, strict=True)
                return list(zip(*(checked(job(), mine, spec) for job, spec in named), strict=True))
            except UserError as error:
                return [str(error)] * len(mine)

        def finish() -> dict[str, Tensor]:
            lines = distributed.share(work, costs) if self.shared else work([])
            if failures := [line for line in lines if isinstance(line, str)]:
                raise UserError(failures[0], everywhere=self.shared)
            parts = torch.tensor(lines, dtype=torch.float64)
            named = {f"reward_{n}": part for n, part in enumerate(parts.T, start=1)}
            return {"reward": parts @ self.weights} | (named if len(named) > 1 else {})

        return finish


def load_scorer(spec: str, loader: Loader, options: RewardSettings) -> Scorer:
    if spec.startswith(SERVER) and "/v2/models/" in spec:
        return InferenceScorer(spec, options.reward_timeout, options.reward_tokenizer)
    if spec.startswith(SERVER):
        return OpenRLHFScorer(spec, options.reward_timeout, options.reward_tokenizer)
    if NO_SCHEME.match(spec):
        raise UserError(f"--reward {spec}: if that is a server, write http://{spec}")
    if spec.startswith("judge:"):
        return JudgeScorer(spec.removeprefix("judge:"), options.judge_question, loader)
    if match := FUNCTION.fullmatch(spec):
        return FunctionScorer(match[1], match[2] or "")
    return ModelScorer(*_parse_model_spec(spec), loader)


def model_in(spec: str) -> str | None:
    """The folder or hub name that a spec names, if it names one."""
    if spec.startswith(SERVER) or NO_SCHEME.match(spec) or FUNCTION.fullmatch(spec):
        return None
    return _parse_model_spec(spec.removeprefix("judge:"))[0]


def _parse_model_spec(spec: str) -> tuple[str, str | None, bool]:
    """MODEL[:LABEL][:pair] -> its three parts. A folder's own name may hold a colon."""
    name, label = spec.removesuffix(":pair"), None
    if ":" in name and not Path(name).is_dir():
        name, _, label = name.rpartition(":")
    return name, label, spec.endswith(":pair")
