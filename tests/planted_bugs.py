"""Plant classic RLHF bugs, one at a time, in a copy of the project, and see the tests catch each.

python tests/planted_bugs.py [NAME ...]
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PPO, SCRIPT = "minirlhf/ppo.py", "train_ppo.py"
# name -> (file, right, wrong)
BUGS = {
    "score-one-slot-early": (
        PPO,
        "== mask.sum(-1, keepdim=True)",
        "== mask.sum(-1, keepdim=True) - 1",
    ),
    "kl-sign": (PPO, "penalty = -kl_coef", "penalty = kl_coef"),
    "kl-averaged-per-token": (
        PPO,
        ".where(mask.bool(), 0).sum(-1)",
        ".where(mask.bool(), 0).mean(-1)",
    ),
    "gae-past-the-end": (
        PPO,
        "values[:, t].where(real, next_value)",
        "values[:, t].where(real, 1)",
    ),
    "min-for-max-in-the-clip": (
        PPO,
        "torch.maximum(plain, clipped)",
        "torch.minimum(plain, clipped)",
    ),
    "ratio-forced-to-1": (
        SCRIPT,
        "policy_loss(logp, old_logp,",
        "policy_loss(logp, logp.detach(),",
    ),
    "k3-sign": (PPO, "torch.expm1(-d) + d", "torch.expm1(d) - d"),
    "controller-sign": (PPO, "1 + error *", "1 - error *"),
    "rloo-includes-itself": (PPO, "keepdim=True) - rewards)", "keepdim=True))"),
    "temperature-missing-from-the-reference": (
        SCRIPT,
        "temperature=cfg.temperature",
        "temperature=1",
    ),
    "temperature-missing-from-the-sampler": (SCRIPT, "stop_ids, cfg.temperature)", "stop_ids)"),
    "top-k-in-rollouts": (SCRIPT, "stop_ids, cfg.temperature)", "stop_ids, cfg.temperature, 2)"),
    "returns-from-whitened-advantages": (
        SCRIPT,
        "ppo.whiten(advantages, mask), returns",
        "ppo.whiten(advantages, mask), ppo.whiten(advantages, mask) + values",
    ),
    "reference-follows-the-policy": (SCRIPT, "policy.frozen()", "policy.frozen(share=True)"),
    "stale-reference-log-probs": (
        "train_dpo.py",
        "known, data.numbers(step)",
        "known, list(range(len(rows)))",
    ),
    "dpo-mean-for-sum": (
        "minirlhf/losses.py",
        "where(mask.bool(), 0).sum(-1)",
        "where(mask.bool(), 0).mean(-1)",
    ),
    "mean-of-means": (
        "minirlhf/optim.py",
        "sum(row.trained_tokens for row in rows)",
        "len(batch.targets)",
    ),
    "positions-restart-at-0": (
        "minirlhf/batch.py",
        "range(len(row.prompt), len(row.prompt) + len(response))",
        "range(len(response))",
    ),
    "responses-see-each-other": (
        "minirlhf/kernels/attention.py",
        "(key_part == 0)",
        "(key_part <= part)",
    ),
}
# The quick files first, since a run ends at its first failure.
TESTS = ["ppo_maths", "model", "train_offline", "train_ppo", "plain_ppo", "exact"]


def caught_by(file, right, wrong):
    if right not in (ROOT / file).read_text():
        sys.exit(f"{file} no longer has {right!r}: give the bug its new place")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("minirlhf", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        for path in [*ROOT.glob("train_*.py"), ROOT / "pyproject.toml"]:
            shutil.copy(path, folder)
        Path(folder, file).write_text((ROOT / file).read_text().replace(right, wrong))
        files = [f"tests/test_{name}.py" for name in TESTS]
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", *files]
        env = os.environ | {"PYTHONPATH": folder, "COLUMNS": "200"}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    failed = re.search(r"^FAILED (\S+)", done.stdout, re.MULTILINE)
    return failed and failed[1]


if __name__ == "__main__":
    missed = 0
    for name in sys.argv[1:] or BUGS:
        test = caught_by(*BUGS[name])
        missed += not test
        print(f"{name}: {test or 'NOT CAUGHT'}", flush=True)
    sys.exit(bool(missed))
