"""Short runs of every trainer give what they gave, so a change that is only of form shows as none.

`python tests/test_pinned.py` prints each run's hash, which on one machine holds to the last bit.
With `--write` it renews pinned.json, for a change that is meant to alter the results.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import read_jsonl, reward_model, stored_model, train, weights, write_jsonl

PINNED = Path(__file__).with_name("pinned.json")
RUNS = {
    "sft": ("sft", "gpt2", {}),
    "sft-chat": ("sft", "llama", {"data": "chats", "weight_decay": 0.1, "lr_decay": "cosine"}),
    "rm": ("rm", "opt-350m", {}),
    "rm-lora": ("rm", "qwen3", {"lora_rank": 2}),
    "dpo": ("dpo", "neox", {"nll_weight": 0.1}),
    "dpo-t5": ("dpo", "flan-t5", {"loss": "ipo", "recompute": True}),
    "ppo": ("ppo", "mistral", {"ppo_epochs": 2, "ptx_data": "pairs", "unfinished_penalty": 1}),
    "ppo-critic": ("ppo", "gpt2", {"critic": "rm", "reward": "rm", "max_new_tokens": 9}),
    "ppo-t5": ("ppo", "t5", {"length_bonus": 0.1, "temperature": 0.7}),
    "rloo": ("ppo", "gpt2", {"advantage": "rloo", "batch_size": 8, "lora_rank": 2}),
    "grpo": ("ppo", "qwen2", {"advantage": "grpo", "batch_size": 8, "micro_batch_tokens": 20}),
}


def digest(name, folder):
    """The figures that the run logged and a projection of each model, and a hash of all weights."""
    command, family, flags = RUNS[name]
    model, out = stored_model(family, folder / "model"), folder / "run"
    rows = [{"prompt": f"Q{n} " * n, "chosen": "good " * n, "rejected": "bad"} for n in range(1, 9)]
    turns = [{"role": role, "content": role} for role in ("user", "assistant")]
    files = {
        "pairs": write_jsonl(folder / "pairs.jsonl", rows),
        "chats": write_jsonl(folder / "chats.jsonl", [{"messages": turns * n} for n in (1, 2, 3)]),
        "rm": "critic" in flags and reward_model(model, folder / "rm"),
    }
    flags = {key: files.get(value, value) for key, value in ({"data": "pairs"} | flags).items()}
    train(
        command, model=model, out=out, steps=3, lr=1e-3, adam_eps=1e-5, eval_fraction=0.3, **flags
    )

    lines, whole = read_jsonl(out / "metrics.jsonl"), hashlib.sha256()
    figures = {f"{k} {x['step']}": x[k] for x in lines for k in x if k not in ("step", "seconds")}
    for export in filter(Path.exists, (out / "model", out / "ema", out / "best")):
        flat = torch.cat([weight.flatten() for _, weight in sorted(weights(export).items())])
        figures[export.name] = (flat.double() @ torch.arange(len(flat)).double().sin()).item()
        whole.update(flat.numpy().tobytes())
    return figures, whole.hexdigest()[:16]


@pytest.mark.parametrize("name", RUNS)
def test_a_short_run_gives_what_it_gave(name, tmp_path):
    pinned, (figures, _) = json.loads(PINNED.read_text())[name], digest(name, tmp_path)
    assert {key: figures[key] for key in pinned} == pytest.approx(pinned, rel=2e-3, abs=5e-4)


if __name__ == "__main__":
    torch.set_num_threads(1)
    results = {}
    for name in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            figures, hashed = digest(name, Path(folder))
        results[name] = {
            key: float(f"{x:.6g}") for key, x in figures.items() if "_error" not in key
        }
        print("#", name, hashed)
    if "--write" in sys.argv:
        lines = (f"{json.dumps(name)}: {json.dumps(figures)}" for name, figures in results.items())
        PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
