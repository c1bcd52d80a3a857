"""Plant classic bugs in our own source, one at a time, and see which shipped check catches each.

python tests/planted_bugs.py [NAME ...]

The checks get our code as they would anyone's. Those that train on the exact task take half a
minute each, so the test suite leaves them, and the bugs that only they see, to this script.
"""

import io
import sys
import tempfile
from contextlib import ExitStack, contextmanager, redirect_stderr
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch

import minirlhf
from minirlhf.commands.exact import recipes
from minirlhf.exact import ExactTask, check_loss, check_piece

ROOT, BETA = Path(__file__).parent.parent, 0.1
FILES = MATHS, LOSSES, PPO, GRPO, DPO = (
    "minirlhf/ppo.py minirlhf/losses.py train_ppo.py train_grpo.py train_dpo.py".split()
)
# name -> (file, right, wrong)
BUGS = {
    "divided-by-length": (
        PPO,
        '"loss": policy_loss',
        '"loss": policy_loss / batch.mask.sum(-1, True)',
    ),
    "min-for-max-in-the-clip": (MATHS, "maximum(plain, clipped)", "minimum(plain, clipped)"),
    "no-importance-ratio": (PPO, "policy_loss(logp, old_logp,", "policy_loss(logp, logp.detach(),"),
    "ratio-against-the-reference": (
        GRPO,
        "clipped_loss(logp, old_logp",
        "clipped_loss(logp, ref_logp",
    ),
    "eos-left-out": (
        PPO,
        "advantages, batch.mask,",
        "advantages, batch.mask & batch.mask.roll(-1, 1),",
    ),
    "score-one-slot-early": (MATHS, "mask.sum(-1, keepdim=True)\n", "mask.sum(-1, True) - 1\n"),
    "score-on-every-token": (MATHS, "scores[:, None].where(last, 0)", "scores[:, None]"),
    "kl-sign": (MATHS, "penalty = -kl_coef", "penalty = kl_coef"),
    "kl-averaged-per-token": (
        MATHS,
        "reference_logprobs).where(mask.bool(), 0).sum",
        "reference_logprobs).where(mask.bool(), 0).mean",
    ),
    "kl-as-a-loss-in-rloo": (GRPO, ' and cfg.recipe != "rloo":', ":"),
    "kl-divided-by-the-spread": (GRPO, "ppo.rloo(scores -", "ppo.grpo(scores -"),
    "baseline-from-the-group-maximum": (
        MATHS,
        "rewards - rewards.mean(",
        "rewards - rewards.amax(",
    ),
    "advantages-of-another-response": (
        PPO,
        "advantages.view(-1, 1)",
        "advantages.view(-1, 1).flip(0)",
    ),
    "dr-grpo-divides-by-length": (GRPO, 'in ("grpo", "gspo")', 'in ("grpo", "gspo", "dr-grpo")'),
    "gae-past-the-end": (
        MATHS,
        "rewards, values = _masked(mask, rewards, values)\n",
        "mask = mask | True\n",
    ),
    "gae-without-gamma": (MATHS, "gamma * lam * next", "lam * next"),
    "gae-without-lambda": (MATHS, "gamma * lam * next", "gamma * next"),
    "returns-from-whitened-advantages": (
        PPO,
        "return ppo.whiten(advantages, mask) if cfg.whiten_advantages else advantages, returns",
        "return (white := ppo.whiten(advantages, mask)), white + values",
    ),
    "whitening-counts-padding": (
        MATHS,
        "(x - masked_mean(x, mask)) * torch",
        "(x - x.mean()) * torch",
    ),
    "whitening-by-the-variance": (MATHS, "rsqrt(masked_variance", "reciprocal(masked_variance"),
    "whitening-with-no-epsilon": (
        MATHS,
        "masked_variance(x, mask) + 1e-8",
        "masked_variance(x, mask)",
    ),
    "clip-with-no-max": (MATHS, "torch.maximum(plain, clipped)", "clipped"),
    "no-clip": (MATHS, "torch.maximum(plain, clipped)", "plain"),
    "ratio-upside-down": (MATHS, "log_ratio.exp()", "(-log_ratio).exp()"),
    "min-for-max-in-the-value-clip": (MATHS, "0.5 * torch.maximum", "0.5 * torch.minimum"),
    "value-clipped-about-0": (MATHS, "old_values - clip, old_values + clip", "-clip, clip"),
    "k3-sign": (MATHS, "torch.expm1(-d) + d", "torch.expm1(d) - d"),
    "dpo-mean-for-sum": (LOSSES, "bool(), 0).sum(-1)", "bool(), 0).sum(-1) / mask.sum(-1)"),
    "dpo-counts-padding": (LOSSES, "logprobs.where(mask.bool(), 0).sum", "logprobs.sum"),
    "dpo-references-swapped": (DPO, "ref_chosen, ref_rejected = ", "ref_rejected, ref_chosen = "),
    "dpo-beta-on-the-policy-alone": (
        LOSSES,
        "beta * (chosen - reference_chosen), beta * (rejected - reference_rejected)",
        "beta * chosen - reference_chosen, beta * rejected - reference_rejected",
    ),
    "dpo-log-of-sigmoid": (
        LOSSES,
        "F.logsigmoid(chosen - rejected)",
        "(chosen - rejected).sigmoid().log()",
    ),
}
# These lie outside any loss, so only training shows them.
TRAINING_BUGS = {
    "no-temperature-in-the-reference": (PPO, "temperature=cfg.temperature", "temperature=1"),
    "top-k-in-rollouts": (PPO, "stop_ids, cfg.temperature,", "stop_ids, cfg.temperature, 2,"),
    "reference-follows-the-policy": (PPO, "policy.frozen()", "policy.frozen(share=True)"),
    "stale-reference-log-probs": (DPO, "known, data.numbers(step)", "known, [*range(len(rows))]"),
}


@contextmanager
def planted(file=None, right="", wrong=""):
    """Fresh copies of the maths and the scripts, with one change."""
    code = SimpleNamespace()
    with ExitStack() as patches:
        for path in FILES:
            source, name = (ROOT / path).read_text(), Path(path).stem
            if path == file:
                assert source.count(right) == 1, f"{file} must have {right!r} once"
                source = source.replace(right, wrong)
            module = vars(code)[name] = ModuleType(f"planted_{name}")
            sys.modules[module.__name__] = module  # where dataclasses look for it
            exec(compile(source, path, "exec"), vars(module))
            if path.startswith("minirlhf/"):
                patches.enter_context(mock.patch.object(minirlhf, name, module))
        yield code


def ppo_tokens(code, logp, old, advantages, mask, clip):
    def forward(batch):
        return torch.stack([logp, zeros], -1)

    cfg, batch, zeros = SimpleNamespace(clip=clip), SimpleNamespace(mask=mask), 0 * old
    before = torch.stack([old, zeros], -1)
    return code.train_ppo.ppo_loss(cfg, forward, 0, batch, before, advantages, zeros)["loss"]


def ppo_advantages(code, rewards, values, mask, gamma=1, lam=1, advantage="gae", whiten=True):
    cfg = SimpleNamespace(gamma=gamma, lam=lam, advantage=advantage, group=4)
    cfg.whiten_advantages = whiten
    return code.train_ppo.estimate_advantages(cfg, rewards, values, mask)


def ppo_group(code, advantage):
    def loss(logp, old, ref, mask, scores):
        rewards = code.ppo.token_rewards(scores, old, ref, mask, BETA)
        gains, _ = ppo_advantages(code, rewards, 0 * old, mask, advantage=advantage, whiten=False)
        return ppo_tokens(code, logp, old, gains, mask, 0.2).where(mask, 0).sum()

    return loss


def grpo_group(code, recipe, beta):
    cfg = SimpleNamespace(recipe=recipe, kl_coef=beta, clip=0.2, clip_high=0.2)
    cfg.max_new_tokens, script = 3, code.train_grpo

    def loss(logp, old, ref, mask, scores):
        kl, batch = code.ppo.response_kl(old, ref, mask), SimpleNamespace(mask=mask)
        gains = script.estimate_advantages(cfg, code.ppo.centered(scores[None]), kl[None])[0]
        return script.grpo_loss(cfg, lambda _: logp, batch, old, ref, gains)["loss"].mean()

    return loss


def dpo_pairs(code, chosen, rejected, ref_chosen, ref_rejected, beta):
    cfg = SimpleNamespace(loss="sigmoid", beta=beta, label_smoothing=0, nll_weight=0)
    logp, ref = (
        torch.stack(x, -1).flatten() for x in [(chosen, rejected), (ref_chosen, ref_rejected)]
    )
    code.train_dpo.response_logprobs = lambda policy, batch: logp
    return code.train_dpo.pair_loss(cfg, None, SimpleNamespace(mask=torch.ones(len(logp), 1)), ref)[
        "loss"
    ]


def quick_checks(code):
    """Each check's name and verdict."""
    pieces = {
        name: getattr(code.ppo, name) for name in ("token_rewards", "whiten", "value_loss", "k3")
    }
    pieces["gae"] = lambda *given: ppo_advantages(code, *given)
    pieces["policy_loss"] = lambda *given: ppo_tokens(code, *given)
    pieces["sequence_logprobs"] = code.losses.sequence_logprobs
    pieces["dpo_loss"] = lambda *given: dpo_pairs(code, *given)
    for advantage in ("rloo", "gae"):
        yield f"check_loss on ppo's {advantage}", check_loss(ppo_group(code, advantage), BETA)
    for recipe, beta in (("rloo", BETA), ("dr-grpo", 0)):
        yield f"check_loss on grpo's {recipe}", check_loss(grpo_group(code, recipe, beta), beta)
    for name, function in pieces.items():
        yield f"check_piece on {name}", check_piece(function, name)


def distance(code, file):
    method, temperature = ("dpo", 1) if file == DPO else ("ppo", 0.6)
    script = getattr(code, f"train_{method}")
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        ExactTask.write(folder)
        words = recipes(Path(folder))[method][1:]
        words += ["--temperature", str(temperature), "--no-guard"] * (method == "ppo")
        script.command_line(script.Config, script.train, words)
        task = ExactTask(folder, temperature=temperature)
        return task.measure(Path(folder, "runs", method, "model")).distance


def caught_by(name):
    file, right, wrong = (BUGS | TRAINING_BUGS)[name]
    with planted(file, right, wrong) as code:
        if name in TRAINING_BUGS:
            return (nats := distance(code, file)) > 0.01 and f"the exact task: {nats:.3f} nats away"
        return next((f"{check}: {found}" for check, found in quick_checks(code) if not found), None)


if __name__ == "__main__":
    missed = 0
    for name in sys.argv[1:] or BUGS | TRAINING_BUGS:
        check = caught_by(name)
        missed += not check
        print(f"{name}: {check or 'NOT CAUGHT'}", flush=True)
    sys.exit(bool(missed))
