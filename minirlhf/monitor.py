"""What goes on around PPO's loop: held-out evaluation, best/, the guard, and the last word."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from minirlhf import distributed, ppo
from minirlhf.chat import plain_text
from minirlhf.console import Stop, print_side_by_side, say
from minirlhf.data.dataset import HELD_OUT_PROMPTS, Data
from minirlhf.data.encode import Query
from minirlhf.guard import PATIENCE, Guard, LengthWatch
from minirlhf.model import Transformer
from minirlhf.pretrained import load_model
from minirlhf.rollout import Rollout
from minirlhf.run import Run
from minirlhf.runtime import generator
from minirlhf.tokenizer import Tokenizer

Collect = Callable[[Transformer, Sequence[Query], torch.Generator, int], Rollout]
SHOWN = 6  # responses of each evaluation that are logged


class Monitor:
    def __init__(
        self,
        run: Run,
        data: Data[Query],
        tokenizer: Tokenizer,
        collect: Collect,
        models: dict[str, Transformer],  # "start", "policy" and, if there is one, "ema"
        kl_target: float,
        guarding: bool,
    ) -> None:
        self.run, self.data, self.tokenizer, self.collect = run, data, tokenizer, collect
        self.models, self.guarding = models, guarding
        self.start = self._sample_training_prompts(models["start"])
        if ppo.constant(scores := self.start.scores):
            say(
                f"Warning: {len(scores)} samples of the starting model all scored {scores[0]:g}. "
                "There is no signal to learn from until one differs. Try SFT first, a reward with "
                "partial credit, or a larger --max-new-tokens or --batch-size."
            )
        self.guard = Guard.from_start(self.start, kl_target)
        self.lengths = LengthWatch(self.guard.start_length)
        self.best_reward, self.best = -math.inf, ""  # and whose it is
        self.unsaved = ""  # that model's name, until it is exported
        self.latest: dict[str, dict[str, Any]] = {}  # each model's last evaluation

    def after_step(self, rollout: Rollout) -> None:
        if halved := self.lengths.watch(rollout):
            say(halved)
            self.run.note("shorter", halved)
        signs = self.guard.watch(rollout)
        if signs and (self.guarding or max(self.guard.streaks.values()) == PATIENCE):
            self._collapsed(signs)
        if self.run.time_to_evaluate:
            if not self.latest:
                self._evaluate("start")
            self.run.log(self._evaluate("policy"), "eval_")
            if "ema" in self.models:
                self.run.log(self._evaluate("ema"), "eval_ema_")
            self._export_best()

    def finish(self) -> None:
        """Export the result, unless it collapsed too late for that to count as lasting."""
        policy = self.models["policy"]
        if signs := self.guard.tripped(self._sample_training_prompts(policy)):
            self._collapsed(signs)
        self._export_ema()
        self.run.export("model", policy, self.tokenizer)
        if self.latest and self.run.writes:
            names = list(self.latest)
            for lines in zip(*(self.latest[name]["samples"] for name in names), strict=True):
                columns = [(f"{x['model']} ({x['reward']:+.2f})", x["response"]) for x in lines]
                print_side_by_side(plain_text(lines[0]["prompt"])[-300:], columns)
            means = [(name, self.latest[name]["summary"]) for name in names]
            print_side_by_side("All held-out prompts", means)

    def _sample_training_prompts(self, model: Transformer) -> Rollout:
        """Enough for steady statistics, at the cost of about one step."""
        prompts = replace(self.data, batch_size=min(max(4 * self.run.cfg.batch_size, 32), 128))
        return self.collect(model, prompts.batch(1), generator(self.data.seed, 0, 1), 1)

    def _evaluate(self, name: str) -> dict[str, float]:
        """Every model and step gets the same random draws, so differences are the models'."""
        queries, model = self.data.held_out, self.models[name]
        group = round(HELD_OUT_PROMPTS / len(queries))
        rollout = self.collect(model, queries, generator(self.data.seed, 0, 2), group)
        metrics, step = rollout.metrics(), 0 if name == "start" else self.run.step
        shown = list(zip(rollout.samples, rollout.scores.tolist(), strict=True))[::group][:SHOWN]
        samples = [
            {"step": step, "model": name, "prompt": s.prompt, "response": s.response, "reward": r}
            for s, r in shown
        ]
        self.run.append("samples.jsonl", samples)
        summary = "reward {reward:+.2f}, {0:.0%} above 0, KL {kl:.2f}".format(
            (rollout.scores > 0).double().mean(), **metrics
        )
        self.latest[name] = {"samples": samples, "summary": summary}
        if metrics["reward"] > self.best_reward and (
            name == "start" or self.guard.healthy(rollout)
        ):
            self.best_reward = metrics["reward"]
            self.best = f"the {name} model of step {step} ({summary})"
            self.unsaved = name
        return metrics

    def _export_best(self) -> None:
        if self.unsaved and self.run.writes:
            model = self.models[self.unsaved]
            if self.unsaved == "start":  # from its file, since the reference may be held in bf16
                model = load_model(model.origin, compact=True)
            self.run.export("best", model, self.tokenizer)
            self.run.note("best", f"best/ holds {self.best}.")
        self.unsaved = ""

    def _export_ema(self) -> None:
        if "ema" in self.models:
            self.run.export("ema", self.models["ema"], self.tokenizer)

    def _collapsed(self, signs: dict[str, str]) -> None:
        """Stop the run or, with the guard off, only note it."""
        folder, told = self.run.folder, [f"{sign}: {why}." for sign, why in signs.items()]
        if not self.guarding:
            return self.run.note("collapsed", " ".join(told))
        if self.data.held_out:  # the average lags the policy, and is often still sound
            if not self.latest:
                self._evaluate("start")
            if "ema" in self.models:
                self._evaluate("ema")
            self._export_best()
        self._export_ema()
        self.run.note("stopped", " ".join(told))
        distributed.gather(None)
        lines = [
            f"Stopped at step {self.run.step}: the policy has collapsed, so no model/ is saved."
        ]
        lines += [f"  {line}" for line in told]
        if self.best:
            lines.append(f"{folder / 'best'} holds {self.best}.")
        if "ema" in self.models:
            lines.append(f"{folder / 'ema'} holds the averaged policy: read its samples first.")
        raise Stop("\n".join([*lines, "If this is what you wanted, add --no-guard."]), status=3)

    def state_dict(self) -> dict[str, Any]:
        plain = {"best_reward": self.best_reward, "best": self.best, "latest": self.latest}
        return plain | {"guard": vars(self.guard), "lengths": vars(self.lengths)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_reward, self.best, self.latest = (
            state["best_reward"],
            state["best"],
            state["latest"],
        )
        self.guard, self.lengths = Guard(**state["guard"]), LengthWatch(**state["lengths"])
