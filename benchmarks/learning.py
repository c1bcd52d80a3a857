"""Train minirlhf and TRL on the same few pairs, with the same batch and rate, and test both.

    python benchmarks/learning.py --model distilbert/distilgpt2 --data pairs.jsonl

Each side otherwise has its own defaults. Both results are saved as plain models, and measured by
the same code on pairs that neither saw.
"""

import json
import random
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import peft
import transformers
import trl
from datasets import Dataset
from work import plain_texts

from minirlhf import losses
from minirlhf.commands import main as minirlhf
from minirlhf.common.flags import REQUIRED, Flags, flag, parse
from minirlhf.common.settings import LORA_RATE, Settings
from minirlhf.data.encode import Rows, encode_rows
from minirlhf.data.records import to_record
from minirlhf.logits import logprobs
from minirlhf.pretrained import hardware, load_tokenizer, lora
from minirlhf.pretrained.loader import Loader

RATES = {"rm": 1e-4, "sft": 1e-4, "dpo": 1e-5}
RANK = 16


@dataclass(kw_only=True)
class Config(Flags):
    model: str = flag("distilbert/distilgpt2", "a folder or a hub name")
    data: str = flag(REQUIRED, "a file of pairs")
    tasks: list[str] = flag(["rm", "sft", "dpo", "rm-lora", "dpo-lora"], "to run")
    sides: list[str] = flag(["ours", "peer"], "to run")
    rows: int = flag(200, "to train on")
    tests: int = flag(300, "other rows, to test on")
    batch: int = flag(16, "rows in a step")
    epochs: int = flag(1, "passes over the rows")
    seeds: int = flag(3, "runs of each side")


def ours(cfg: Config, task: str, rows: list[dict], lr: float, rank: int, seed: int, out: Path):
    (data := out / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = {"model": cfg.model, "data": data, "out": out / "run", "lr": lr, "seed": seed}
    flags |= {"batch-size": cfg.batch, "epochs": cfg.epochs, "lora-rank": rank, "eval-fraction": 0}
    minirlhf([task, *(word for name, value in flags.items() for word in (f"--{name}", str(value)))])
    return out / "run/model"


def peer(cfg: Config, task: str, rows: list[dict], lr: float, rank: int, seed: int, out: Path):
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.model)
    if tokenizer.pad_token in (None, tokenizer.eos_token):  # or a score is not read at the EOS
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(len(tokenizer) - 2)
    if task == "rm":
        load = partial(
            transformers.AutoModelForSequenceClassification.from_pretrained, num_labels=1
        )
    else:
        load = transformers.AutoModelForCausalLM.from_pretrained
    model, name = load(cfg.model, dtype="float32"), "Reward" if task == "rm" else task.upper()
    device = hardware.find_device("auto")
    settings = getattr(trl, f"{name}Config")(
        str(out / "run"),
        per_device_train_batch_size=cfg.batch,
        num_train_epochs=cfg.epochs,
        learning_rate=lr,
        seed=seed,
        bf16=hardware.has_bf16(device),
        use_cpu=device.type == "cpu",
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    adapters = rank and peft.LoraConfig(
        r=rank,
        lora_alpha=lora.ALPHA,
        target_modules="all-linear",
        task_type="SEQ_CLS" if task == "rm" else "CAUSAL_LM",
    )
    trainer = getattr(trl, f"{name}Trainer")(
        model,
        args=settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=adapters or None,
    )
    trainer.train()
    (trainer.model.merge_and_unload() if rank else trainer.model).save_pretrained(out / "model")
    transformers.AutoTokenizer.from_pretrained(cfg.model).save_pretrained(out / "model")
    return out / "model"


def measure(cfg: Config, task: str, folder: Path, tests: list[dict]) -> dict[str, float]:
    loader, tokenizer = Loader(Settings()), load_tokenizer(cfg.model)
    records = [to_record(row, "completion" if task == "sft" else "pair") for row in tests]
    encoded = Rows(encode_rows(records, tokenizer, tokenizer.context, task == "rm", Counter()))
    rows = [encoded[number] for number in range(len(encoded))]

    def sums(name: str | Path):
        return loader.workers.infer(partial(logprobs, loader.load_frozen(str(name))), rows).sum(-1)

    if task == "sft":
        return {"loss": -sums(folder).sum().item() / sum(row.trained_tokens for row in rows)}
    if task == "rm":
        scores = loader.workers.infer(loader.load_frozen(str(folder), "scores").scores, rows)
    else:
        scores = 0.1 * (sums(folder) - sums(cfg.model))
    chosen, rejected = scores.view(-1, 2).unbind(-1)
    return {
        "accuracy": losses.wins(chosen, rejected).mean().item(),
        "loss": losses.bradley_terry_loss(chosen, rejected).mean().item(),
    }


def main() -> None:
    cfg = parse(Config, None, __doc__, None)
    texts = [row for row in plain_texts(cfg.data) if row[1] != row[2]]
    random.Random(0).shuffle(texts)
    print("| Task | Side | Held-out figure: the mean (each seed) |\n|---|---|---|")
    for name in cfg.tasks:
        task, rank = name.removesuffix("-lora"), RANK * name.endswith("-lora")
        keys = ["prompt", "completion"] if task == "sft" else ["prompt", "chosen", "rejected"]
        rows = [dict(zip(keys, row, strict=False)) for row in texts[: cfg.rows + cfg.tests]]
        lr = RATES[task] * (LORA_RATE if rank else 1)
        for side in cfg.sides:
            train, results = {"ours": ours, "peer": peer}[side], []
            for seed in range(cfg.seeds):
                with tempfile.TemporaryDirectory() as out, redirect_stdout(sys.stderr):
                    folder = train(cfg, task, rows[: cfg.rows], lr, rank, seed, Path(out))
                    results.append(measure(cfg, task, folder, rows[cfg.rows :]))
            figures = {key: [result[key] for result in results] for key in results[0]}
            cells = [
                f"{key} {fmean(values):.3f} ({', '.join(f'{x:.3f}' for x in values)})"
                for key, values in figures.items()
            ]
            print(f"| {name} | {side} | {'; '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
