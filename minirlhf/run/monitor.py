"""Around the loop of PPO or GRPO: evaluation, best/, the guard, and the last word."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

from minirlhf import ppo
from minirlhf.common import comparison
from minirlhf.common.console import Stop, print_side_by_side, say
from minirlhf.common.stats import shown
from minirlhf.data.dataset import HELD_OUT_PROMPTS, Data
from minirlhf.data.encode import Query
from minirlhf.data.split import digest
from minirlhf.distributed import generator
from minirlhf.ema import EMA
from minirlhf.logits import logprobs
from minirlhf.model import Transformer
from minirlhf.pretrained import lora
from minirlhf.rewards import Reward
from minirlhf.run import Run
from minirlhf.run.guard import PATIENCE, Guard, LengthWatch
from minirlhf.run.metrics import Measured
from minirlhf.run.rollout import Rollout
from minirlhf.tokenizer import Tokenizer
from minirlhf.tokenizer.messages import plain_text

# (model, prompts, random draws, responses to each prompt) -> their rollout
Respond = Callable[[Transformer, Sequence[Query], torch.Generator, int], Rollout]
SHOWN = 6  # responses of each evaluation that are logged
FEW_TOKENS = 4096  # so few are not worth saving
OVERSHOOT = 1.2  # times the KL target, where the controller's correction is at its most
EVIDENCE = 64, 512  # prompts on which a suspect is tried, and tried again for a rare answer


class Monitor:
    """It samples with the script's own `respond`, and scores and measures those samples itself."""

    def __init__(
        self,
        run: Run,
        data: Data[Query],
        tokenizer: Tokenizer,
        respond: Respond,
        reward: Reward,
        policy: Transformer,
        start: Transformer,  # the policy as it begins: a frozen copy, or to save memory, itself
        reference: Transformer | None,
        ema: EMA[Transformer] | None = None,
    ) -> None:
        self.run, self.data, self.tokenizer = run, data, tokenizer
        self.respond, self.reward, self.reference = respond, reward, reference
        self.models = {"start": start, "policy": policy} | ({"ema": ema.average} if ema else {})
        self.cfg: Any = run.cfg  # RolloutSettings, with the script's `kl_target` if it has one
        self.start = self._score(self._sample(start))
        self._describe_start()
        # Its log-probs matter only once KL is high, so they wait, if there is a copy to ask.
        starting = cache(
            lambda: Measured.by(self.start, *self._logprobs(start, self.start)).metrics()
        )
        if start is policy and reference and reward.learned:
            starting()
        self.guard = Guard(self.start, reward, starting)
        self.lengths = LengthWatch(median(map(len, self.start.responses)))
        self.streak = 0  # steps in a row that have shown a sign
        self.best_reward, self.best = -math.inf, ""  # and whose it is
        self.latest: dict[str, dict[str, Any]] = {}  # each model's last evaluation
        # With no copy to evaluate later, the start's held-out answers are taken now.
        self._early = self._held_out(policy) if start is policy and data.held_out else None
        run.review = self._review

    def after_step(self, rollout: Rollout, logp: Tensor, ref_logp: Tensor | None) -> None:
        """Log the step's rollout, and watch it for signs of collapse."""
        rollout = Measured.by(rollout, logp, ref_logp)
        self.run.log(rollout.metrics())
        if halved := self.lengths.watch(rollout):
            say(halved)
            self.run.note("shorter", halved)
        self.streak = self.streak + 1 if self._signs(rollout) else 0

    def finish(self) -> None:
        """Export the result, unless it has collapsed."""
        if signs := self._judge("policy"):
            self._collapsed(signs)
        # It has passed the guard, so it is fit to be the best.
        if "policy" in self.latest and self._offer("policy"):
            self.run.mark()
        self.reward.tell_cuts()
        self._export_ema()
        self.run.export("model", self.models["policy"], self.tokenizer)
        if self.latest:
            self._close()

    def _close(self) -> None:
        """Show a few held-out answers side by side, and what `minirlhf compare` would say."""
        for name, latest in self.latest.items():
            if "outcomes" not in latest:  # a checkpoint of format 1 has none
                latest["outcomes"] = (rollout := self._answers(name)).outcomes(rollout.kl)
        results = {name: latest["outcomes"] for name, latest in self.latest.items()}
        group = len(results["start"]["reward"]) // len(self.data.held_out)
        prompts = [
            digest(query.record.prompt) for query in self.data.held_out for _ in range(group)
        ]
        lines = [comparison.against(k, x, results["start"], prompts) for k, x in results.items()]
        self.run.write_comparison(lines)
        if self.run.writes:
            for samples in zip(
                *(latest["samples"] for latest in self.latest.values()), strict=True
            ):
                columns = [(f"{x['model']} ({x['reward']:+.2f})", x["response"]) for x in samples]
                print_side_by_side(plain_text(samples[0]["prompt"])[-300:], columns)
            print(f"\n{comparison.table(lines)}\nbest/ holds {self.best}.")

    def _answers(self, name: str) -> Measured:
        return (name == "start" and self._early) or self._held_out(self.models[name])

    def _describe_start(self) -> None:
        scores, cut = self.start.scores, int((~self.start.finished).sum())
        limit = f"--max-new-tokens {self.cfg.max_new_tokens}"
        say(f"{cut} of {len(scores)} samples of the starting model were cut off at {limit}.")
        if ppo.constant(scores):
            say(
                f"Warning: {len(scores)} samples of the starting model all scored {scores[0]:g}. "
                "There is no signal to learn from until one differs. Try SFT first, a reward with "
                "partial credit, or a larger --max-new-tokens or --batch-size."
            )

    def _review(self) -> None:
        # A sign that is accounted for goes on showing, so it is looked into ever less often.
        due = self.streak in [PATIENCE * 2**n for n in range(self.streak.bit_length())]
        if due and (signs := self._judge("policy")):
            self._collapsed(signs)
        if self.run.time_to_evaluate:
            self._evaluate([name for name in self.models if name != "start"])

    def _signs(self, rollout: Measured, part: float = 1.0) -> dict[str, str]:
        return self.guard.signs(rollout, getattr(self.cfg, "kl_target", 0), part)

    def _score(self, rollout: Rollout) -> Rollout:
        return replace(rollout, rewards=self.reward.start(rollout.samples)())

    def _measure(self, model: Transformer, rollout: Rollout) -> Measured:
        scoring = self.reward.start(rollout.samples)  # a server works while the passes run
        logp, ref_logp = self._logprobs(model, rollout)
        return Measured.by(replace(rollout, rewards=scoring()), logp, ref_logp)

    def _logprobs(self, model: Transformer, rollout: Rollout) -> tuple[Tensor, Tensor | None]:
        """Under the model, and under the reference if there is one."""
        temperature = self.cfg.temperature
        logp = {  # one pass, if the model is the reference
            m: self.run.workers.infer(partial(logprobs, m, temperature=temperature), rollout.rows)
            for m in dict.fromkeys([model, self.reference or model])
        }
        return logp[model], logp[self.reference] if self.reference else None

    def _held_out(self, model: Transformer) -> Measured:
        """Every model and step gets the same random draws, so differences are the models'."""
        queries, draws = self.data.held_out, generator(self.data.seed, 0, 2)
        group = round(HELD_OUT_PROMPTS / len(queries))
        return self._measure(model, self.respond(model, queries, draws, group))

    def _sample(self, model: Transformer, size: int = 0, group: int = 1) -> Rollout:
        """Always the same prompts and draws: a policy that hasn't changed can't seem to have."""
        size, group = (size, group) if size else self._sample_size()
        prompts = replace(self.data, batch_size=size).batch(1)
        return self.respond(model, prompts, generator(self.data.seed, 0, 1), group)

    def _sample_size(self) -> tuple[int, int]:
        """Prompts, and responses to each: 32 to 128 responses, for about a step's tokens."""
        tokens = max(self.data.step_tokens, FEW_TOKENS)
        responses = int(
            max(32, min(4 * self.cfg.batch_size, 128, tokens / self.cfg.max_new_tokens))
        )
        length = fmean(len(query.ids) for query in self.data.batch(1))
        prompts = int(max(2, min(responses, tokens / length)))  # a long prompt is run once
        return prompts, round(responses / prompts)

    def _judge(self, name: str, part: float = 1.0) -> dict[str, str]:
        """The ways in which a model has collapsed, if any."""
        model = self.models[name]
        signs = self._signs(self._measure(model, self._sample(model)), part)
        for prompts in EVIDENCE:
            if signs:
                signs = self.guard.upheld(signs, self._score(self._sample(model, prompts, group=2)))
            if signs.keys() - {"sameness", "length collapse"}:  # which no rare answer explains
                break
        return signs

    def _evaluate(self, names: list[str]) -> None:
        fit = []
        for name in ["start"] * (not self.latest) + names:
            rollout = self._answers(name)
            figures = self._record(name, rollout)
            if name != "start" and "policy" in names:
                self.run.log(figures, "eval_" if name == "policy" else f"eval_{name}_")
            # One that has overshot the KL target got its reward at a price that was not on offer.
            target = self.cfg.guard and name != "start" and getattr(self.cfg, "kl_target", 0)
            if (
                target
                and figures.get("kl", 0) - 2 * figures.get("kl_error", 0) > OVERSHOOT * target
            ):
                continue
            # Nor is one that is half way to collapsing worth keeping.
            suspect = self.cfg.guard and name != "start" and self._signs(rollout, part=0.5)
            if figures["reward"] > self.best_reward and not (suspect and self._judge(name, 0.5)):
                fit.append(name)
        if fit:
            self._offer(max(fit, key=lambda name: self.latest[name]["reward"]))

    def _record(self, name: str, rollout: Measured) -> dict[str, float]:
        step = 0 if name == "start" else self.run.step
        group = len(rollout.samples) // len(self.data.held_out)
        pairs = list(zip(rollout.samples, rollout.scores.tolist(), strict=True))[::group][:SHOWN]
        samples = [
            {"step": step, "model": name, "prompt": s.prompt, "response": s.response, "reward": r}
            for s, r in pairs
        ]
        self.run.append("samples.jsonl", samples)
        figures = rollout.estimates(self.reward.log_odds)
        told = [f"reward {shown(figures, 'reward', '+.2f')}"]
        told += [f"{shown(figures, 'above_0', '.0%')} above 0"] if self.reward.log_odds else []
        told += [f"KL {shown(figures, 'kl', '.2f')}"] if self.reference else []
        told += [f"{shown(figures, 'length', '.1f')} tokens"]
        told += [f"{shown(figures, 'eos_rate', '.0%')} end"]
        summary = ", ".join(told)
        self.latest[name] = {"samples": samples, "summary": summary, "step": step}
        self.latest[name] |= {"reward": figures["reward"], "outcomes": rollout.outcomes(rollout.kl)}
        return figures

    def _offer(self, name: str) -> bool:
        """Make a model that has just been evaluated the best, if it is."""
        latest, model = self.latest[name], self.models[name]
        if latest.get("reward", -math.inf) <= self.best_reward:
            return False
        self.best_reward = latest["reward"]
        whose = "starting model" if name == "start" else f"{name} of step {latest['step']}"
        self.best = f"the {whose} ({latest['summary']})"
        if name == "start" and lora.adapters(model):
            model = model.frozen()
            for weight in model.parameters():  # which are all changes to the start
                weight.zero_()
        elif name == "start" and (self.run.writes or model.sharded):
            model = self.run.loader.read(model.origin)  # since it may be held in bf16
        self.run.export("best", model, self.tokenizer)
        self.run.note("best", f"best/ holds {self.best}.")
        return True

    def _export_ema(self) -> None:
        if "ema" in self.models:
            self.run.export("ema", self.models["ema"], self.tokenizer)

    def _collapsed(self, signs: dict[str, str]) -> None:
        """Stop the run or, with the guard off, only note it."""
        folder, told = self.run.folder, [f"{sign}: {why}." for sign, why in signs.items()]
        if not self.cfg.guard:
            return self.run.note("collapsed", " ".join(told))
        if self.data.held_out:  # the average lags the policy, and is often still sound
            self._evaluate(["ema"] * ("ema" in self.models))
        self._export_ema()
        self.run.note("stopped", " ".join(told))
        self.run.mark()
        lines = [
            f"Stopped at step {self.run.step}: the policy has collapsed, so no model/ is saved."
        ]
        lines += [f"  {line}" for line in told]
        if self.best:
            lines.append(f"{folder / 'best'} holds {self.best}.")
        if "ema" in self.models:
            lines.append(f"{folder / 'ema'} holds the averaged policy: read its samples first.")
        lines.append(f"If this is what you wanted, give --out {folder} --resume --no-guard.")
        raise Stop("\n".join(lines), status=3, everywhere=True)

    def state_dict(self) -> dict[str, Any]:
        plain = {name: getattr(self, name) for name in ("best_reward", "best", "latest", "streak")}
        return plain | {"lengths": vars(self.lengths)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_reward, self.best = state["best_reward"], state["best"]
        self.latest, self.streak = state["latest"], state.get("streak", 0)
        self.lengths = LengthWatch(**state["lengths"])
