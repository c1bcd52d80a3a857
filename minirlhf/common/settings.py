"""The flags that commands have in common. A script's Config adds its own."""

import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_type_hints

from minirlhf.common import previous
from minirlhf.common.console import UserError, say
from minirlhf.common.flags import CHOSEN, REQUIRED, Flags, flag, option
from minirlhf.common.hub import OPENINGS

LORA_RATE = 10  # adapters start from nothing, and want a rate this many times higher
LONGEST_ROW = 32768  # tokens, by default
WINDOW = 1024
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"
ROLLOUT_STEPS = 100
FILM = {"steps": 70, "train_layers": 3, "lr": 2e-4, "minibatches": 1, "eval_every": 24}
FILM |= {"kl_target": 5.0, "kl_coef": 0.06, "kl_spring": 2.0}
ANOTHER_JOB = {"model", "data", "reward", "max_new_tokens", "train_layers", "lora_rank"}


def learning_rate(small: float, large: float | None = None) -> Any:
    """The flag of the peak rate, from the rates that suit 82M weights and 7B."""
    help = f"peak learning rate (default: {small:g} at 82M weights, {large or small:g} at 7B)"
    return flag(CHOSEN, help, at_least=0, rates=(small, large or small))


@dataclass(kw_only=True)
class Settings(Flags):
    """The flags of everything that runs a model."""

    device: str = flag("auto", "auto, cpu, cuda, cuda:N or mps", on_resume="free")
    precision: Literal["auto", "fp32", "bf16"] = flag(
        "auto", "of matrix products; auto takes bf16 if the hardware has it and it suits the model"
    )
    micro_batch_tokens: int | None = flag(
        None,
        "in one pass; changes only memory and time (default: suits model and device)",
        above=0,
        on_resume="free",
    )


CHAT_HELP = "take each plain prompt as a user's message, through the chat template"
TEMPLATE_HELP = "a Jinja file to use in place of the model's chat template"
STOP_HELP = "texts at which a sampled response also ends; \\n is a new line"
LENGTH_HELP = f"tokens in a prompt and a response (default: the context, up to {LONGEST_ROW:,})"
REWARD_HELP = "file.py:function, a reward model, CLASSIFIER:LABEL, judge:MODEL, or a server's URL"


@dataclass(kw_only=True)
class RewardSettings(Settings):
    """The flags of everything that takes a reward."""

    reward: list[str] = flag(REQUIRED, REWARD_HELP)
    reward_weights: list[float] = flag([], "one for each --reward (default: 1 each)")
    reward_tokenizer: str | None = flag(None, "for a server that takes input_ids")
    reward_timeout: float = flag(60.0, "seconds to wait for a server", above=0, on_resume="free")
    judge_question: str | None = flag(None, "what a judge is asked, to answer with yes or no")

    def __post_init__(self) -> None:
        super().__post_init__()
        weights = self.reward_weights
        if weights and (len(weights) != len(self.reward) or not all(map(math.isfinite, weights))):
            raise UserError(f"--reward-weights needs {len(self.reward)} finite numbers")


@dataclass(kw_only=True)
class OptimizerSettings(Flags):
    warmup: float = flag(0.05, "share of the steps in which the rate rises", at_least=0, at_most=1)
    lr_decay: Literal["linear", "cosine", "none"] = flag("linear", "how the rate then falls")
    weight_decay: float = flag(0.0, "AdamW's, on matrices and embeddings", at_least=0)
    adam_eps: float = flag(1e-8, "a gradient well under this barely moves its weight", above=0)
    adam_beta2: float = flag(0.999, "decay of the mean squared gradient", at_least=0, below=1)
    max_grad_norm: float = flag(1.0, "clip the gradient to this norm; 0 turns it off", at_least=0)
    shard_optimizer: bool = flag(
        False, "divide Adam's state between processes, to save memory", on_resume="free"
    )


@dataclass(kw_only=True)
class TrainSettings(OptimizerSettings, Settings):
    """The flags of all trainers. Each script's Config adds its own."""

    model: str = flag(REQUIRED, "folder or hub name of the starting model", on_resume="model")
    data: list[str] = flag(REQUIRED, "files to train on", on_resume="files")
    columns: list[str] = flag([], "other column names, as in prompt=question chosen=response_j")
    chat: bool = flag(False, CHAT_HELP)
    chat_template: str | None = flag(None, TEMPLATE_HELP, on_resume="files")
    out: str | None = flag(None, "run folder (default: a new one under runs/)", on_resume="free")
    steps: int | None = flag(None, "steps to train for, in place of --epochs", above=0)
    epochs: float | None = flag(None, "passes over the data (default: 1; up to 3 if few)", above=0)
    batch_size: int = flag(16, "rows in a step, over all processes", above=0)
    lr: float = learning_rate(5e-5, 1e-6)
    max_length: int = flag(CHOSEN, LENGTH_HELP, at_least=2)
    window: int = flag(
        CHOSEN,
        f"tokens in a piece of a .txt file (default: --max-length, or {WINDOW:,})",
        at_least=2,
    )
    seed: int = flag(0, "fixes the split, the order of rows and all sampling", at_least=0)
    eval_data: list[str] = flag([], "held-out files, in place of a split", on_resume="files")
    eval_fraction: float = flag(
        CHOSEN, "share held out; 0 turns it off (default: suits the file)", at_least=0, below=1
    )
    split: Literal["text", "shuffle"] = flag("text", "by text, all trainers hold out the same rows")
    eval_every: int | None = flag(
        None, "steps between evaluations (default: a quarter of the run)", above=0, on_resume="free"
    )
    save_every: int | None = flag(
        None, "steps between checkpoints (default: 5 minutes)", above=0, on_resume="free"
    )
    log_to: Literal["tensorboard", "wandb"] | None = flag(
        None, "send the metrics there too", on_resume="free"
    )
    resume: bool = flag(False, "go on with the run in --out, with its settings", on_resume="free")
    lora_rank: int = flag(0, "train adapters of this rank, such as 16; 0 trains all", at_least=0)
    train_layers: int = flag(0, "train only this many top blocks; 0 trains all", at_least=0)
    lora_stop_rows: bool = flag(True, "where the head is frozen, train a stop token that it lacks")
    recompute: bool = flag(
        False, "recompute each block in the backward pass, to save memory", on_resume="free"
    )
    shard_model: bool = flag(
        False, "divide the models' weights between processes too (FSDP2)", on_resume="free"
    )
    memory_gb: float | None = flag(
        None, "that each process may use (default: its device's)", above=0, on_resume="free"
    )
    compile: bool | None = flag(
        None, "use torch.compile (default: if the run is long enough to gain)", on_resume="free"
    )

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        """On resuming, what is not given comes from the run, and not from today's defaults."""
        if not given.get("resume"):
            return given
        if not given.get("out"):
            raise UserError("--resume needs --out, the folder of the run to go on with")
        stored, hints = previous.read_config(given["out"]), get_type_hints(cls)
        given = {name: value for name, value in given.items() if value is not None}
        if given.keys() & {"steps", "epochs"}:
            stored |= {"steps": None, "epochs": None}
        for spec in fields(cls):
            if spec.init and spec.name in stored and spec.name not in given:
                value, kind = stored[spec.name], spec.metadata.get("on_resume")
                if kind in ("files", "model", "reward") or spec.name == "reward_tokenizer":
                    value = previous.located(value, stored, given["out"])
                path = value is not None and Path in (hints[spec.name], *get_args(hints[spec.name]))
                given[spec.name] = Path(value) if path and isinstance(value, str) else value
        return given

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps and self.epochs:
            raise UserError("--steps and --epochs both set the length of the run: give one")
        # A book is cut anyway, and a row, which is never split between passes, must fit in memory.
        self.window = self.window or self.max_length or WINDOW


@dataclass(kw_only=True)
class RolloutSettings(RewardSettings, TrainSettings):
    """The flags of a trainer that samples. With no data and no reward, its job is film reviews."""

    model: str = flag("distilbert/distilgpt2", "the starting policy", on_resume="model")
    data: list[str] = flag([], "files of prompts (default: film reviews')", on_resume="files")
    reward: list[str] = flag([], REWARD_HELP, on_resume="reward")
    epochs: float | None = flag(
        None, f"passes over the prompts (default: {ROLLOUT_STEPS} steps)", above=0
    )
    batch_size: int = flag(32, "responses in a step, over all processes", above=0)
    max_new_tokens: int = flag(CHOSEN, "the longest response (default: suits the model)", above=0)
    stop: list[str] = flag([], STOP_HELP)
    long_prompts: Literal["drop", "cut"] = flag("drop", "those with no room for a response")
    temperature: float = flag(1.0, "of sampling, and of every log-prob", above=0)
    guard: bool = flag(True, "stop if the policy collapses", on_resume="free")

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        """PPO's film job has settings of its own, which were tuned for it alone."""
        given, is_ppo = super().completed(given), FILM.keys() <= {spec.name for spec in fields(cls)}
        if not is_ppo or given.keys() & ANOTHER_JOB:
            return given
        taken = {*given, *["steps"] * ("epochs" in given), *["kl_coef"] * ("kl_target" in given)}
        tuned = {name: value for name, value in FILM.items() if name not in taken}
        say(f"Chose {' '.join(f'{option(k)} {x:g}' for k, x in tuned.items())}, for film reviews.")
        return given | tuned

    def __post_init__(self) -> None:
        if not self.data and not self.reward:
            self.data, self.reward = [OPENINGS], [SENTIMENT]
            self.choose("max_new_tokens", 16, "for film reviews")
        if not self.data or not self.reward:
            missing = "--reward" if self.data else "--data"
            raise UserError(f"{missing} is required, unless both --data and --reward are left out")
        super().__post_init__()
        if not self.steps and not self.epochs:
            self.steps = ROLLOUT_STEPS
