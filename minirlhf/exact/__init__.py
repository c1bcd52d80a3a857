"""A task so small that the right answer to RLHF can be written down.

A response is up to four tokens from "a", "b", "c" and EOS, so there are 121, and any expectation is
a short sum. The policy that maximises E[r] - beta KL(pi || pi_ref) is

    pi*(y | x) = pi_ref(y | x) exp(r(x, y) / beta) / Z(x)

and any other falls short of that maximum by exactly beta KL(pi || pi*).

At pi* every advantage is 0, so a trainer that only weighs them wrongly gets there too. `check_loss`
and `check_piece` see such faults.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor

from minirlhf.batch import Row, pack
from minirlhf.common.console import UserError
from minirlhf.common.folders import make_empty_folder
from minirlhf.exact.gradient import check_loss
from minirlhf.exact.pieces import check_piece
from minirlhf.logits import logprobs
from minirlhf.model import Transformer
from minirlhf.pretrained import load_model, load_tokenizer, save_model
from minirlhf.pretrained.untrained import write_new_model
from minirlhf.tokenizer.new import letter_tokenizer

__all__ = ["ExactTask", "Measurement", "check_loss", "check_piece", "noisy", "reward"]

LETTERS, EOS_ID, PAD_ID, MAX_NEW_TOKENS, BETA = "abc", 0, 4, 4, 1.0
PROMPTS = ["a", "cab"]
# Those of four letters were cut off, and have no EOS.
RESPONSES = [
    "".join(text) for n in range(MAX_NEW_TOKENS + 1) for text in product(LETTERS, repeat=n)
]
PAIRS, DEMONSTRATIONS = 30_000, 30_000

# (prompts' ids, responses' ids) -> log pi(response | prompt) for each
PolicyFunction = Callable[[list[list[int]], list[list[int]]], Iterable[Any]]
Policy = PolicyFunction | Transformer | str | Path


def reward(prompts: Sequence[str], responses: Sequence[str]) -> list[float]:
    """2 for starting with the prompt's last letter, 1.5 for each "ab", -0.3 for each letter."""
    scores = []
    for prompt, response in zip(prompts, responses, strict=True):
        echoes = response[:1] == prompt[-1:]
        scores.append(2 * echoes + 1.5 * response.count("ab") - 0.3 * len(response))
    return scores


def noisy(seed: int = 0) -> Callable[[Sequence[str], Sequence[str]], list[float]]:
    """A reward that passes or fails at random, and has the mean of `reward`, and so its optimum."""
    every = [score for x in PROMPTS for score in reward([x] * len(RESPONSES), RESPONSES)]
    fail, success, draws = min(every), max(every), Random(seed)

    def noisy_reward(prompts: Sequence[str], responses: Sequence[str]) -> list[float]:
        means = reward(prompts, responses)
        return [success if draws.uniform(fail, success) < mean else fail for mean in means]

    return noisy_reward


def prompt_ids(text: str) -> list[int]:
    return [LETTERS.index(letter) + 1 for letter in text]


def response_ids(text: str) -> list[int]:
    return [*prompt_ids(text), EOS_ID][:MAX_NEW_TOKENS]


@dataclass
class Measurement:
    """Exact means over the prompts."""

    distance: float  # KL(pi || pi*), in nats
    reward: float
    kl: float  # KL(pi || pi_ref)
    distances: dict[str, float] = field(default_factory=dict)  # for each prompt alone


@torch.no_grad()
def _silence_padding(folder: Path) -> None:
    """Make the last state's first channel a constant, which gives the pad token a logit of -50."""
    model = load_model(folder)
    gain, bias = model.final_norm.parameters()
    gain[0], bias[0] = 0, 2
    model.embed.weight[PAD_ID] = 0
    model.embed.weight[PAD_ID, 0] = -25
    save_model(model, load_tokenizer(folder), folder)


class ExactTask:
    """Its tables are [prompts, responses], in float64."""

    def __init__(self, folder: str | Path, beta: float = BETA, temperature: float = 1.0) -> None:
        if not (Path(folder) / "model").is_dir():
            raise UserError(f"{folder} holds no exact task: write one with `minirlhf exact DIR`")
        if not beta > 0:
            raise UserError(f"beta must be above 0, not {beta}")
        self.beta, self.temperature = beta, temperature
        self.reference = self.logprobs(Path(folder) / "model")
        rewards = [reward([prompt] * len(RESPONSES), RESPONSES) for prompt in PROMPTS]
        self.rewards = torch.tensor(rewards, dtype=torch.float64)

    def optimum(self, beta: float | None = None) -> Tensor:
        """log pi*"""
        return (self.reference + self.rewards / (beta or self.beta)).log_softmax(-1)

    def measure(self, policy: Policy) -> Measurement:
        return self._measure(self.logprobs(policy))

    def frontier(self, betas: Iterable[float]) -> list[Measurement]:
        """The optima for these betas. No policy has more reward for the same KL."""
        return [self._measure(self.optimum(beta)) for beta in betas]

    @torch.no_grad()
    def logprobs(self, policy: Policy) -> Tensor:
        prompts, responses = list(map(prompt_ids, PROMPTS)), list(map(response_ids, RESPONSES))
        if isinstance(policy, str | Path):
            policy = load_model(policy)
        if isinstance(policy, Transformer):
            if policy.config.vocab_size not in (PAD_ID, PAD_ID + 1):
                raise UserError("this model has another vocabulary: start from the task's model/")
            batch = pack([Row(prompt, responses) for prompt in prompts], policy.device)
            values = logprobs(policy, batch, self.temperature).cpu().double().sum(-1)
        else:
            given = policy([p for p in prompts for _ in responses], responses * len(prompts))
            values = torch.tensor([float(value) for value in given], dtype=torch.float64)
        table = values.view(len(prompts), -1)
        if not table.logsumexp(-1).abs().max() < 0.01:
            raise UserError(
                f"the policy's probabilities sum to {table.exp().sum(-1).tolist()}, and not to 1: "
                "give the sum of log-probs over each response's ids, as they are passed. "
                "A model that has been trained on its padding may also have learnt to write it"
            )
        return table.log_softmax(-1)

    def _measure(self, logp: Tensor) -> Measurement:
        tables = torch.stack([logp - self.optimum(), self.rewards, logp - self.reference])
        each = (logp.exp() * tables).where(logp > -torch.inf, 0).sum(-1)  # [3, prompts]
        distance, score, kl = each.mean(-1).tolist()
        return Measurement(distance, score, kl, dict(zip(PROMPTS, each[0].tolist(), strict=True)))

    @classmethod
    def write(cls, folder: str | Path, t5: bool = False) -> ExactTask:
        """Write model/, reward.py, and the prompts, pairs and demonstrations."""
        folder = Path(folder)
        make_empty_folder(folder)
        sizes = {"layers": 2, "width": 32, "heads": 2, "context": 16}
        tokenizer = letter_tokenizer(LETTERS, pad=not t5)  # T5 has no bias to silence one with
        write_new_model(folder / "model", tokenizer, **sizes, std=0.1, t5=t5)
        if not t5:
            _silence_padding(folder / "model")
        code = "from minirlhf.exact import noisy, reward\n\nnoisy_reward = noisy(seed=0)\n"
        (folder / "reward.py").write_text(code)
        task, draws = cls(folder), torch.Generator().manual_seed(0)
        files = {
            "prompts": [{"prompt": prompt} for prompt in PROMPTS],
            "pairs": task._pairs(draws),
            "demonstrations": task._demonstrations(draws),
        }
        for name, rows in files.items():
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return task

    def _pairs(self, draws: torch.Generator) -> Iterable[dict[str, Any]]:
        """Two different responses, of which the first wins with chance sigmoid(r_1 - r_2).

        Independent coin tosses would need several times the pairs to pin the optimum down. So
        responses are drawn from sqrt(pi*), and the tosses are stratified: sorted by the rarer
        response, with one random offset for all, each response wins very nearly its due share.
        """
        prompts = torch.arange(PAIRS) % len(PROMPTS)
        weights = (self.optimum() / 2).exp()[prompts]
        pairs = torch.multinomial(weights, 2, generator=draws)
        pairs = pairs.gather(-1, weights.gather(-1, pairs).argsort(-1))
        order = ((prompts * len(RESPONSES) + pairs[:, 0]) * len(RESPONSES) + pairs[:, 1]).argsort()
        prompts, pairs = prompts[order], pairs[order]
        first, second = self.rewards[prompts[:, None], pairs].unbind(-1)
        due = torch.cat([torch.rand(1, generator=draws), (first - second).sigmoid()]).cumsum(0)
        wins = due.floor().diff() > 0
        ranked = pairs.where(wins[:, None], pairs.flip(-1))
        for prompt, pair in zip(prompts.tolist(), ranked.tolist(), strict=True):
            row: dict[str, Any] = {"prompt": PROMPTS[prompt]}
            for key, text in zip(("chosen", "rejected"), (RESPONSES[n] for n in pair), strict=True):
                row |= {key: text, f"{key}_finished": len(text) < MAX_NEW_TOKENS}
            yield row

    def _demonstrations(self, draws: torch.Generator) -> Iterable[dict[str, Any]]:
        """Samples of pi* itself, which SFT can imitate."""
        prompts = torch.arange(DEMONSTRATIONS) % len(PROMPTS)
        picks = torch.multinomial(self.optimum()[prompts].exp(), 1, generator=draws)
        for prompt, (pick,) in zip(prompts.tolist(), picks.tolist(), strict=True):
            text = RESPONSES[pick]
            yield {
                "prompt": PROMPTS[prompt],
                "completion": text,
                "finished": len(text) < MAX_NEW_TOKENS,
            }
