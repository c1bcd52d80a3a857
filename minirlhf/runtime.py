"""Running models over a global batch: on the device, in micro-batches, across processes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from minirlhf import distributed, hardware, lora
from minirlhf.batch import Batch, Row, pack
from minirlhf.console import say
from minirlhf.flags import Settings, TrainSettings
from minirlhf.model import Transformer
from minirlhf.pretrained import Head, load_model
from minirlhf.sampler import Sampling, generate

# A token in the KV cache takes at most a sixteenth of the memory of one being trained on.
CACHED_PER_TRAINED_TOKEN = 16


def generator(*key: int) -> torch.Generator:
    """Random numbers that depend on the key alone, such as (seed, step): no state to save."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


def fill(numbers: Sequence[int], costs: Sequence[int], limit: int) -> list[list[int]]:
    """Cut the numbers, in order, into groups that cost at most `limit`, or are a single item."""
    groups: list[list[int]] = []
    room = 0
    for number in numbers:
        if not groups or costs[number] > room:
            groups.append([])
            room = limit
        groups[-1].append(number)
        room -= costs[number]
    return groups


class Runtime:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        hardware.use_huge_pages()
        self.device = hardware.find_device(self.settings.device)
        self.choices: dict[str, Any] = {}  # what `auto` decided; a resumed run decides the same
        self._fitting: list[int] = []  # for each model, the micro-batch that suits it
        self._kept: tuple[Sequence[Row], list[Batch]] | None = None  # by `infer`, for an update

    @property
    def micro_batch_tokens(self) -> int:
        return self.settings.micro_batch_tokens or min(self._fitting, default=2048)

    def load(self, name: str, head: Head = "language", role: str = "model") -> Transformer:
        """A model to train."""
        return self.place(load_model(name, head, compact=True), role)

    def load_frozen(self, name: str, head: Head = "language", role: str = "model") -> Transformer:
        """A model that is only run."""
        model = load_model(name, head, compact=True)
        self._move(model, role, train_matrices=False)
        return model.frozen(share=True)

    def load_reference(self, name: str, policy: Transformer) -> Transformer:
        """A frozen model that rounds where the policy does."""
        model = load_model(name, compact=True)
        precision = "bf16" if policy.dtype == torch.bfloat16 else "fp32"
        self._move(model, "reference", train_matrices=False, precision=precision)
        return model.frozen(share=True)

    def place(self, model: Transformer, role: str = "model") -> Transformer:
        """Move a model to the device, and make it ready to train as the settings say."""
        cfg = self.settings if isinstance(self.settings, TrainSettings) else None
        self._move(model, role, train_matrices=not (cfg and cfg.lora_rank))
        model.recompute = bool(cfg and cfg.recompute)
        if cfg and cfg.lora_rank:
            lora.adapt(model, cfg.lora_rank, generator(cfg.seed))
        return model

    def _move(
        self, model: Transformer, role: str, train_matrices: bool, precision: str = ""
    ) -> None:
        self._fitting.append(hardware.micro_batch_tokens(model.config, self.device))
        # The matrices follow once their type is known: in fp32 they may not fit on the device.
        matrices = {linear.weight for linear in model.linears().values()}
        for tensor in {*model.parameters(), *model.buffers()} - matrices:
            tensor.data = tensor.data.to(self.device)
        precision = precision or self.settings.precision
        if precision == "auto":
            key = f"{role} precision"
            if key not in self.choices:  # machines may differ, and all follow the first
                self.choices[key] = distributed.gather(hardware.choose_precision(model))[0]
            precision = self.choices[key]
        say(f"The {role} runs on {self.device.type} in {precision}.")
        model.compute_in(torch.bfloat16 if precision == "bf16" else torch.float32)
        for matrix in matrices:
            dtype = torch.float32 if train_matrices else model.dtype
            matrix.data = matrix.data.to(self.device, dtype)

    def micro_batches(self, rows: Sequence[Row], only: Sequence[int] | None = None) -> list[Batch]:
        """This process's share of the rows, or of those whose numbers are in `only`."""
        only = range(len(rows)) if only is None else only
        costs = [row.tokens for row in rows]
        mine = [only[i] for i in distributed.my_share([costs[n] for n in only])]
        firsts = [0, *accumulate(len(row.responses) for row in rows)]
        return [
            pack(
                [rows[n] for n in group],
                self.device,
                index=[i for n in group for i in range(firsts[n], firsts[n + 1])],
            )
            for group in fill(mine, costs, self.micro_batch_tokens)
        ]

    def update_batches(self, rows: Sequence[Row], only: Sequence[int]) -> list[Batch]:
        """The micro-batches of an update. Whatever `infer` kept is used now or never."""
        kept, self._kept = self._kept, None
        if kept and kept[0] is rows and len(only) == len(rows):
            return kept[1]
        return self.micro_batches(rows, only)

    def infer(
        self, function: Callable[[Batch], Tensor], rows: Sequence[Row], keep: bool = False
    ) -> Tensor:
        """`function` over all rows, with no gradients: [responses] or [responses, time, ...].

        `keep` says that the next update is on all these rows, and needs the same results. It then
        finds its first micro-batch's in `batch.kept`. To keep more would take more memory.
        """
        batches, mine = self.micro_batches(rows), []
        for batch in batches:
            with torch.set_grad_enabled(keep and batch is batches[0]):
                result = function(batch)
            if result.requires_grad:
                batch.kept, self._kept = result, (rows, batches)
            mine.append((batch.index, result.detach()))
        if distributed.world_size() > 1:
            mine = [(index.cpu(), part.cpu()) for index, part in mine]
        parts = [part for theirs in distributed.gather(mine) for part in theirs]
        sizes = [max(axis) for axis in zip(*(part.shape[1:] for _, part in parts), strict=True)]
        whole = parts[0][1].new_zeros(sum(len(row.responses) for row in rows), *sizes)
        for index, part in parts:
            corner: tuple[Any, ...] = (index, *map(slice, part.shape[1:]))
            whole[corner] = part
        return whole.to(self.device)

    def sample(
        self,
        model: Transformer,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        draws: torch.Generator,
        group: int = 1,
    ) -> list[Row]:
        """`group` responses to each prompt, the same however the work is divided."""
        uniform = torch.rand(len(prompts), group, sampling.max_new_tokens, generator=draws)
        costs = [group * (len(prompt) + sampling.max_new_tokens) for prompt in prompts]

        def work(mine: list[int]) -> list[Row]:
            rows: dict[int, Row] = {}
            for part in self._cacheable(mine, costs):
                sampled = generate(model, [prompts[n] for n in part], sampling, uniform[part])
                rows.update(zip(part, sampled, strict=True))
            return [rows[n] for n in mine]

        return distributed.share(work, costs)

    def _cacheable(self, numbers: list[int], costs: list[int]) -> Iterator[list[int]]:
        """Groups of like length, since a cache gives each of its rows room for the longest."""
        numbers = sorted(numbers, key=lambda n: -costs[n])
        while numbers:
            limit = CACHED_PER_TRAINED_TOKEN * self.micro_batch_tokens
            count = max(1, limit // costs[numbers[0]])
            yield numbers[:count]
            numbers = numbers[count:]
