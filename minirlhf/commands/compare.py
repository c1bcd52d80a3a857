"""Tell whether training helped: each model against the first, on the same prompts and draws.

minirlhf compare --model START runs/a/model runs/b/model --data prompts.jsonl --reward R
minirlhf compare runs/ppo               # its start, model/, ema/ and best/, on its held-out rows
minirlhf compare runs/dpo --reward R
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from minirlhf import ppo
from minirlhf.commands.asking import AskSettings, Job, prepare
from minirlhf.commands.held_out import held_out_prompts, stored_flags
from minirlhf.common import comparison, previous
from minirlhf.common.comparison import FEW, Outcomes
from minirlhf.common.console import UserError, say
from minirlhf.common.flags import CHOSEN, REQUIRED, flag, parse
from minirlhf.data.records import Record, read_records
from minirlhf.data.split import digest
from minirlhf.distributed import generator
from minirlhf.logits import logprobs
from minirlhf.model import Transformer
from minirlhf.pretrained import labels, load_config
from minirlhf.pretrained.loader import Loader
from minirlhf.rewards import Reward
from minirlhf.sampler import Sampling

RESPONSES = 256  # from each model, at the least, by default
RESULTS = ("model", "ema", "best")
# What a run's folder says, unless the command line does. Its reward's options go with its reward.
FROM_RUN = ("chat", "chat_template", "max_new_tokens", "max_length", "stop", "temperature")
WITH_REWARD = ("reward", "reward_weights", "reward_tokenizer", "judge_question")


@dataclass(kw_only=True)
class Config(AskSettings):
    model: list[str] = flag(REQUIRED, "the start and then the trained models, or a run's folder")
    n: int = flag(
        CHOSEN, f"responses to each prompt (default: {RESPONSES} or more in all)", above=0
    )
    best_of: int = flag(
        8, "for a baseline, the best of so many of the start's; 0 is none", at_least=0
    )
    temperature: float = flag(1.0, "of sampling, and of KL", above=0)
    jsonl: bool = flag(False, "print a line of JSON for each model")
    run: str | None = flag(None, "the run whose held-out rows to use, if there is no --data")

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        names = given.get("model", [])
        if not (runs := [name for name in names if previous.read_config(name)]):
            return given
        if len(names) > 1:
            raise UserError(
                f"{runs[0]} is a run's folder, which must be given alone. To compare several runs, "
                f"give their start and each one's model/, with --run {runs[0]} for the prompts"
            )
        folder, stored = Path(names[0]).expanduser(), stored_flags(names[0])
        if not (results := [str(folder / n) for n in RESULTS if (folder / n).is_dir()]):
            raise UserError(f"{folder} has no model/ yet: let it finish, with --resume")
        if labels(load_config(results[0], None)):
            raise UserError(f"{folder} trained a reward model: test it with `minirlhf score`")
        taken = FROM_RUN + WITH_REWARD * ("reward" not in given)
        own = {name: stored[name] for name in taken if stored.get(name) is not None}
        return {"run": names[0]} | own | given | {"model": [stored["model"], *results]}

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.model) < 2:
            raise UserError("--model needs the start and then a trained model, or a run's folder")
        if not self.reward:
            raise UserError("--reward is required, as what the models are compared by")
        if not self.data and not self.run:
            raise UserError("--data is required: prompts that the models were not trained on")


class Examiner:
    """Samples, scores and measures each model's responses. Only the start is kept in memory."""

    def __init__(self, cfg: Config, start: Job) -> None:
        self.cfg, self.loader, self.first = cfg, Loader(cfg), start
        self.reward = Reward(cfg.reward, self.loader, cfg)
        self.start = self.loader.load_frozen(start.name, role=f"model {start.name}")

    def of_start(self, n: int, *key: int) -> Outcomes:
        return self._outcomes(self.first, self.start, n, key, has_kl=False)

    def of(self, job: Job) -> Outcomes:
        role = f"model {job.name}"
        if load_config(job.name) == load_config(self.first.name):
            # It must round as its start does, or the difference would count as KL and as gain.
            model = self.loader.load_reference(job.name, self.start, role)
        else:
            model = self.loader.load_frozen(job.name, role=role)
        ours, theirs = (j.tokenizer.files.tokenizer.get_vocab() for j in (job, self.first))
        # KL needs the start's probability of the very same tokens.
        has_kl = ours == theirs and model.causal == self.start.causal
        if not has_kl:
            say(f"{job.name} and the start have other tokens, so there is no KL between them.")
        return self._outcomes(job, model, self.cfg.n, (), has_kl)

    def _outcomes(
        self, job: Job, model: Transformer, n: int, key: Sequence[int], has_kl: bool
    ) -> Outcomes:
        cfg, workers, tokenizer = self.cfg, self.loader.workers, job.tokenizer
        sampling = Sampling(
            cfg.max_new_tokens, tokenizer.stop_ids, cfg.temperature, ended=tokenizer.ended
        )
        whole: Outcomes = defaultdict(list)
        for _, rollout in job.respond(workers, model, sampling, generator(cfg.seed, *key), n):
            rollout.rewards, kl = self.reward.start(rollout.samples)(), None
            if has_kl:
                logp, start_logp = (
                    workers.infer(partial(logprobs, m, temperature=cfg.temperature), rollout.rows)
                    for m in (model, self.start)
                )
                kl = ppo.response_kl(logp.cpu(), start_logp.cpu(), rollout.mask)
            for name, values in rollout.outcomes(kl).items():
                whole[name] += values
        return dict(whole)


def _prompts(cfg: Config, notes: Counter[str]) -> list[Record]:
    """A file that has the columns of the run's own is read as that was."""
    if cfg.run and not cfg.columns:
        with suppress(UserError):
            columns = stored_flags(cfg.run).get("columns", [])
            return list(read_records(cfg.data, "prompt", columns, notes, cfg.chat))
    notes.clear()
    return list(read_records(cfg.data, "prompt", cfg.columns, notes, cfg.chat))


def main(argv: Sequence[str]) -> None:
    words = ["--model"] * any(not word.startswith("-") for word in argv[:1]) + list(argv)
    cfg = parse(Config, words, __doc__, "minirlhf compare")
    notes: Counter[str] = Counter()
    records = _prompts(cfg, notes) if cfg.data else held_out_prompts(str(cfg.run), cfg.columns)
    first, *others = prepare(cfg, records, notes)
    cfg.choose("n", math.ceil(RESPONSES / len(records)), f"for {len(records):,} prompts")
    prompts = [digest(record.prompt) for record in records for _ in range(cfg.n)]

    examiner = Examiner(cfg, first)
    start = examiner.of_start(cfg.n) | {"kl": [0.0] * len(prompts)}
    lines = [comparison.against(first.name, start, start, prompts)]
    lines += [comparison.against(job.name, examiner.of(job), start, prompts) for job in others]
    baseline = []
    if (n := cfg.best_of) > 1:
        # From fresh draws. One pick for a prompt will do, where errors are taken over prompts.
        picks = cfg.n if len(set(prompts)) < FEW else 1
        best = comparison.best_of(n, examiner.of_start(n * picks, 1), cfg.n // picks)
        line = comparison.against(f"best of {n} from the start", best, start, prompts)
        baseline = [line | {"n": n, "kl_bound": comparison.kl_bound(n)}]
    examiner.reward.tell_cuts()

    if cfg.jsonl:
        lines[0]["best_of"] = baseline[0] if baseline else None
        print("\n".join(map(json.dumps, lines)))
    else:
        print(comparison.table(lines + baseline))
        if not cfg.data and any(Path(name).name == "best" for name in cfg.model):
            print("best/ was picked on these prompts, which flatters it.")
