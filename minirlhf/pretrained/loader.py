"""Putting models on the device, in the precision and with the adapters that the flags ask for."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from minirlhf.common.console import say
from minirlhf.common.settings import Settings, TrainSettings
from minirlhf.critic import Critic, HeadCritic, ModelCritic
from minirlhf.distributed import Workers, gather, generator
from minirlhf.kernels.cuda import free_bytes
from minirlhf.kernels.shards import is_sharded
from minirlhf.model import Transformer
from minirlhf.pretrained import Head, hardware, load_model, load_tokenizer, lora, skeleton
from minirlhf.pretrained.freezing import freeze, top
lazy from minirlhf.pretrained.sharded import Mesh, ShardedWorkers  # slow to import

# What a trained weight will yet need: its gradient, Adam, the EMA, the reference and the sampler.
BYTES_TO_COME = 20
LEAST_CACHE_BYTES = 2**30


class Loader:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        hardware.use_huge_pages()
        self.device = hardware.find_device(self.settings.device)
        self.workers = Workers(self.device, settings.micro_batch_tokens or 2048)
        self.choices: dict[str, Any] = {}  # what `auto` decided; a resumed run decides the same
        self._fitting: list[int] = []  # for each model, the micro-batch that suits it
        self._to_come = 0  # bytes that the models so far will yet take
        self._precisions: set[str] = set()
        self.mesh: Any = None  # the processes that models are sharded over

    def shard_over(self, shards: int) -> None:
        """From now on, each model is divided between so many processes."""
        self.mesh = Mesh(self.device, shards)
        self.workers = ShardedWorkers(**vars(self.workers))

    def unsharded(self) -> Loader:
        """For models that each process runs by itself."""
        alone = copy.copy(self)
        alone.mesh = None
        return self if self.mesh is None else alone

    def read(self, name: str, head: Head = "language") -> Transformer:
        """A model as its files have it, or this process's share of that."""
        return load_model(name, head, compact=True, mesh=self.mesh)

    def load(self, name: str, head: Head = "language", role: str = "model") -> Transformer:
        """A model to train."""
        return self.place(self.read(name, head), role)

    def load_frozen(self, name: str, head: Head = "language", role: str = "model") -> Transformer:
        """A model that is only run."""
        model = self.read(name, head)
        self._move(model, role)
        return model.frozen(share=True)

    def load_reference(
        self, name: str | None, policy: Transformer, role: str = "reference"
    ) -> Transformer:
        """A frozen model that rounds where the policy does. With no name, it is a copy of that."""
        if name is None:
            return policy.frozen()
        model = self.read(name)
        precision = "bf16" if policy.dtype == torch.bfloat16 else "tf32" if self._tf32 else "fp32"
        self._move(model, role, precision=precision)
        return model.frozen(share=True)

    def load_critic(
        self, name: str | None, policy: str, normalize: bool = True, gain: float = 5
    ) -> Critic:
        """`name` is a reward model, a language model that gets a new head, or None for a head."""
        if name is None:
            return HeadCritic(skeleton(policy).config.embed_width, gain).to(self.device)
        return ModelCritic(self.load(name, "new score", "critic"), normalize).to(self.device)

    def place(self, model: Transformer, role: str = "model") -> Transformer:
        """Move a model to the device, and make it ready to train as the settings say."""
        if not isinstance(cfg := self.settings, TrainSettings):
            self._move(model, role, trained=top(model, 0))
            return model
        trained = top(model, cfg.train_layers)
        self._move(model, role, trained=() if cfg.lora_rank else trained)
        model.recompute = cfg.recompute
        if cfg.lora_rank:
            lora.adapt(model, cfg.lora_rank, generator(cfg.seed), cfg.train_layers)
        else:
            for module in set(model.modules()) - trained:
                freeze(module)
        learns_words = model.config.outputs or (model.head or model.embed).weight.requires_grad
        if cfg.lora_stop_rows and model.origin and not learns_words:
            self._train_stop_rows(model, cfg)
        shards = self.mesh.size(-1) if model.sharded else 1
        self._to_come += BYTES_TO_COME * sum(map(torch.numel, model.parameters())) // shards
        if model.sharded and not model.config.outputs:  # the sampler's copy is whole
            weights = sum(map(torch.numel, (*model.parameters(), *model.buffers())))
            self._to_come += model.dtype.itemsize * weights
        self._size_the_cache()
        return model

    def _size_the_cache(self) -> None:
        """A GPU keeps the sampler's cache during training. It gets half of what that will leave."""
        if self.device.type == "cuda":
            spare = free_bytes(self.device) - self._to_come
            self.workers.decoding.cache_bytes = max(spare // 2, LEAST_CACHE_BYTES)

    def _train_stop_rows(self, model: Transformer, cfg: TrainSettings) -> None:
        tokenizer = load_tokenizer(model.origin)
        tokenizer.suit(cfg.chat_template)
        if ids := lora.untrained(model, tokenizer.stop_ids):
            say(f"The model never learnt to write {tokenizer.show(ids)}, so that is trained too.")
            lora.train_rows(model, ids, as_input=not cfg.train_layers)

    def _use(self, precision: str, role: str) -> None:
        """TF32 is one switch for all models, so it is on only while none needs whole fp32."""
        was_on = self._tf32
        self._precisions.add(precision)
        if self.device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = self._tf32
        used = "fp32" if precision == "tf32" and not self._tf32 else precision
        others = ", and so now do those in tf32" * (was_on and not self._tf32)
        say(f"The {role} runs on {self.device.type} in {used}{others}.")

    @property
    def _tf32(self) -> bool:
        return "tf32" in self._precisions and "fp32" not in self._precisions

    def _move(
        self,
        model: Transformer,
        role: str,
        trained: Collection[nn.Module] = (),
        precision: str = "",
    ) -> None:
        self.workers.decoding.forget()
        self._fitting.append(hardware.micro_batch_tokens(model.config, self.device))
        tokens = self.settings.micro_batch_tokens or min(self._fitting)
        # A sharded reward model's rows are joined up to this size, and must be the same everywhere.
        self.workers.micro_batch_tokens = min(gather(tokens)) if model.sharded else tokens
        # The matrices follow once their type is known: in fp32 they may not fit on the device.
        matrices = {id(linear.weight) for linear in model.linears().values()}
        for tensor in (*model.parameters(), *model.buffers()):
            if id(tensor) not in matrices and not is_sharded(tensor):
                tensor.data = tensor.data.to(self.device)
        precision = precision or self.settings.precision
        if precision == "auto":
            key = f"{role} precision"
            if key not in self.choices:
                self.choices[key] = hardware.choose_precision(model)
            precision = self.choices[key]
        self._use(precision, role)
        model.compute_in(torch.bfloat16 if precision == "bf16" else torch.float32)
        if model.sharded:  # its twin would keep the matrices that are now replaced
            vars(model)["forward"].forget()
        for linear in model.linears().values():
            dtype = torch.float32 if linear in trained else model.dtype
            linear.weight = nn.Parameter(linear.weight.detach().to(self.device, dtype))
        self._size_the_cache()
