"""The work that both sides are given: a model, rows, and sizes."""

import json
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

ONLINE = ("ppo", "rloo", "grpo", "sample")  # tasks whose rows are prompts
GROUP, EPOCHS = 4, 2  # responses to a prompt in RLOO and GRPO; passes over each rollout
WORDS = "the of and to in is that for it as was with be by on not he this are or".split()


@dataclass
class Work:
    task: str
    folder: str  # holds rows.jsonl, in the order of the steps
    model: str
    reward: str  # a reward model of the same shape, which is also where the critic starts
    steps: int  # the first warms up, and is timed apart
    batch: int
    new_tokens: int
    lora_rank: int
    device: str
    precision: str
    micro_batch: int = 0  # the peer's in rows, and ours in tokens; 0 is our default
    compile: bool | None = None
    profile: bool = False

    @classmethod
    def given(cls) -> Work:
        return cls(**json.loads(sys.argv[1]))

    @property
    def prompts(self) -> int:
        """Rows of the file that one step uses."""
        return self.batch // GROUP if self.task in ("rloo", "grpo") else self.batch

    def rows(self) -> list[dict[str, str]]:
        lines = (Path(self.folder) / "rows.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]


class Clock:
    """Notes when each step ends, and the peak memory by then."""

    def __init__(self, work: Work) -> None:
        self.work, self.ends, self.peak = work, [], 0

    def tick(self) -> None:
        if self.work.device == "cuda":
            torch.cuda.synchronize()
            self.peak = torch.cuda.max_memory_allocated()
        else:
            # Not getrusage's peak, which a process inherits from its parent.
            status = Path("/proc/self/status").read_text()
            self.peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
        self.ends.append(time.time())

    def report(self, **more: object) -> None:
        result = {"ends": self.ends, "peak": self.peak, **more}
        (Path(self.work.folder) / "result.json").write_text(json.dumps(result))


def write_rows(work: Work, data: str | None, lengths: list[int] | None, limit: int) -> None:
    """Plain-text rows that need no truncating. Every step gets a like spread of lengths."""
    from minirlhf.pretrained import load_tokenizer

    tokenizer, draws = load_tokenizer(work.model), np.random.default_rng(0)
    wanted = (work.steps + 1) * work.prompts  # one more step is profiled
    if data:
        texts = plain_texts(data)
    else:  # with no lengths given, they are spread much as HH-RLHF's are
        sizes = draws.lognormal([4.6, 3.9, 3.8], 0.75, (20 * wanted, 3)).astype(int) + 1
        sizes = [[lengths[0], lengths[1] - 1, lengths[1] - 1]] * wanted if lengths else sizes
        texts = [[" " + " ".join(draws.choice(WORDS, n)) for n in row] for row in sizes]

    def size(row: list[str]) -> int:
        prompt, *responses = map(len, tokenizer.prompts(row))
        return prompt if work.task in ONLINE else prompt + max(responses) + 1

    sized = [(size(row), row) for row in texts if all(map(str.strip, row)) and row[1] != row[2]]
    fitting = [row for n, row in sorted(sized) if n <= limit or lengths]
    spread = [fitting[(2 * i + 1) * len(fitting) // (2 * wanted)] for i in range(wanted)]
    steps = np.arange(wanted).reshape(work.prompts, -1)
    steps[1::2] = steps[1::2, ::-1]  # dealt back and forth, so that no step gets all the longest
    names = ["prompt", "completion"] if work.task == "sft" else ["prompt", "chosen", "rejected"]
    names = names[:1] if work.task in ONLINE else names
    with (Path(work.folder) / "rows.jsonl").open("w") as file:
        for step in steps.T:
            for number in draws.permutation(step):
                file.write(json.dumps(dict(zip(names, spread[number], strict=False))) + "\n")


def plain_texts(data: str) -> list[list[str]]:
    """The prompt, chosen and rejected of each pair in a file, with no need of a template."""
    from minirlhf.data.records import read_records

    return [
        [record.prompt, *record.responses]
        if isinstance(record.prompt, str)
        else [_transcript(record.prompt), *(" " + text for text in record.responses)]
        for record in read_records([data], "pair", [], Counter())
    ]


def _transcript(messages: list[dict[str, str]]) -> str:
    turns = [f"{m['role'].replace('user', 'human').title()}: {m['content']}" for m in messages]
    return "\n\n".join([*turns, "Assistant:"])
