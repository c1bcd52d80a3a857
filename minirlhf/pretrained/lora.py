"""LoRA (Hu et al. 2021): freeze each matrix W, and train a change of low rank, W + s B A."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from minirlhf.common import hub
from minirlhf.common.console import UserError
from minirlhf.kernels.shards import whole
from minirlhf.model import Linear, Transformer
from minirlhf.pretrained.adapters import RECORD
from minirlhf.pretrained.families import family_of
from minirlhf.pretrained.freezing import freeze, top
from minirlhf.pretrained.weights import as_stored, their_pieces
from minirlhf.tokenizer import Tokenizer

ALPHA = 32  # s = ALPHA / rank, so that one learning rate suits every rank
TWIN = 0.1  # of the usual distance between rows


class Adapted(Linear):
    def __init__(self, base: Linear, rank: int, draws: torch.Generator) -> None:
        super().__init__(0, 0, bias=False)
        self.weight, self.bias, self.dtype = base.weight, base.bias, base.dtype
        freeze(self)
        (outputs, inputs), device = base.weight.shape, base.weight.device
        a = (2 * torch.rand(rank, inputs, generator=draws) - 1) / inputs**0.5
        self.a = nn.Parameter(a.to(device))
        self.b = nn.Parameter(torch.zeros(outputs, rank, device=device))  # so it starts as the base
        self.scale = ALPHA / rank

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim > 2:
            return self.forward(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        x = x.to(self.dtype)
        narrow = F.linear(x, self.a.to(self.dtype)) * self.scale  # [tokens, rank]
        return super().forward(x).addmm_(narrow, self.b.to(self.dtype).T)

    def change(self) -> Tensor:
        return self.scale * self.b.detach().cpu() @ self.a.detach().cpu()  # never in TF32


class Rows(nn.Module):
    """A frozen vocabulary matrix, of which a few rows are trained."""

    def __init__(self, base: Tensor, ids: Sequence[int], as_input: bool) -> None:
        super().__init__()
        self.as_input = as_input  # if not, frozen blocks above it need no backward pass
        self.base = nn.Buffer(base, persistent=False)
        self.ids = nn.Buffer(torch.tensor(ids, device=base.device), persistent=False)
        self.start = nn.Buffer(whole(base)[self.ids], persistent=False)
        self.change = nn.Parameter(torch.zeros_like(self.start))

    @property
    def weight(self) -> Tensor:
        return whole(self.base).index_add(0, self.ids, self.change)

    def forward(self, ids: Tensor) -> Tensor:
        change = self.change if self.as_input else self.change.detach()
        return self.base[ids] + (ids[..., None] == self.ids).float() @ change


def untrained(model: Transformer, ids: Sequence[int]) -> list[int]:
    """Those whose output row has a twin, as unused rows do. No state can favour just one twin."""
    matrix, found = whole((model.head or model.embed).weight.detach()), []
    for n in (n for n in ids if n < len(matrix)):
        distances = torch.cat([(part - matrix[n]).norm(dim=-1) for part in matrix.split(4096)])
        found += [n] * bool(distances.kthvalue(2).values < TWIN * distances.median())
    return found


def train_rows(model: Transformer, ids: Sequence[int], as_input: bool = True) -> None:
    rows = Rows((model.head or model.embed).weight, ids, as_input)
    model.add_module("head" if model.head else "embed", rows)


def adapt(model: Transformer, rank: int, draws: torch.Generator, blocks: int = 0) -> None:
    """Give the top blocks' matrices (0: all) adapters. Only those and a score head are trained."""
    adapted = top(model, blocks)
    if not model.linears():
        raise UserError(f"{model.origin} has no linear layers for --lora-rank to adapt")
    for name, linear in model.linears().items():
        if linear in adapted:
            model.set_submodule(name, Adapted(linear, rank, draws))
    for name, module in model.named_modules():
        if name != "score" and not isinstance(module, Adapted):
            freeze(module)


def adapters(model: Transformer) -> dict[str, Adapted]:
    return {name: m for name, m in model.named_modules() if isinstance(m, Adapted)}


def save_adapter(
    model: Transformer, folder: Path, tokenizer: Tokenizer, home: Path | None = None
) -> None:
    """A folder for peft. Matrices that we stack, such as q, k and v, each get a copy of one A.

    `home` is where the folder will be, if it is being written under another name.
    """
    config, family = model.config, family_of(model.config.source)
    weights, targets = {}, []
    for name, layer in adapters(model).items():
        for key, b in their_pieces(model, f"{name}.weight", layer.b).items():
            targets.append(target := key.removesuffix(".weight"))
            weights[f"{target}.lora_A.weight"] = layer.a.detach().clone()
            weights[f"{target}.lora_B.weight"] = b.T if family.transposed else as_stored(b)
    if config.outputs:
        weights["score.weight"] = model.score.weight.detach()
    tokens = {}
    for name, rows in model.named_children():
        if isinstance(rows, Rows):
            (key,) = their_pieces(model, f"{name}.weight", rows.base)
            tokens[target := key.removesuffix(".weight")] = rows.ids.tolist()
            weights[f"{target}.token_adapter.trainable_tokens_delta"] = (
                rows.start + rows.change.detach()
            )
    folder.mkdir()
    tokenizer.save(folder)
    if not config.outputs:
        hub.write_json(folder / "generation_config.json", tokenizer.generation_config())
    elif "minirlhf" in config.source:
        hub.write_json(folder / RECORD, {"minirlhf": config.source["minirlhf"]})
    base = model.origin
    if config.outputs and config.source.get("pad_token_id") in tokenizer.stop_ids:
        _write_base(model, tokenizer, folder)
        base = str((home or folder).resolve() / "base")
    weights = {f"base_model.model.{key}": w.contiguous().cpu() for key, w in weights.items()}
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    task = "SEQ_CLS" if config.outputs else "SEQ_2_SEQ_LM" if family.encoder else "CAUSAL_LM"
    settings: dict[str, object]
    settings = {"peft_type": "LORA", "task_type": task, "base_model_name_or_path": base}
    settings |= {"r": len(layer.a), "lora_alpha": ALPHA, "target_modules": targets}
    settings |= {"fan_in_fan_out": family.transposed}
    settings |= {"trainable_token_indices": tokens} if tokens else {}
    hub.write_json(folder / "adapter_config.json", settings)


def _write_base(model: Transformer, tokenizer: Tokenizer, adapter: Path) -> None:
    """Links to the base's weights, beside a config in which EOS is not the padding.

    transformers reads a score at the last id that isn't padding, and an adapter can't say which
    that is.
    """
    (base := adapter / "base").mkdir()
    files = hub.weight_files(model.origin)
    for file in (*files, *files[0].parent.glob("*.index.json")):
        (base / file.name).symlink_to(file.resolve())
    pad = tokenizer.save(adapter, own_pad=True)
    tokenizer.save(base, own_pad=True)
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    source = {key: value for key, value in model.config.source.items() if key != "auto_map"}
    hub.write_json(base / "config.json", source | labels | {"pad_token_id": pad})
