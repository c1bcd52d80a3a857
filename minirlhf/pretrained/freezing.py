"""Training only part of a model.

A frozen weight becomes a buffer. So the optimiser, DDP, the EMA and checkpoints, which all deal in
parameters, see only what is trained, and every copy of the model shares the rest.
"""

from torch import nn

from minirlhf.model import Transformer

AFTER_THE_BLOCKS = ("final_norm", "project_out", "head", "head_bias", "score")


def freeze(module: nn.Module) -> None:
    """Its own weights, and not its children's."""
    for name, weight in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        module.register_buffer(name, weight.detach(), persistent=False)


def top(model: Transformer, blocks: int) -> set[nn.Module]:
    """The modules of the top blocks and of what follows them. With 0 blocks, all modules."""
    after = [child for name, child in model.named_children() if name in AFTER_THE_BLOCKS]
    parts = [*model.blocks[-blocks:], *after] if blocks else [model]
    return {module for part in parts for module in part.modules()}
