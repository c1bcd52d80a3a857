"""x W^T + b, by whichever route is fastest for the shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_ROWS = 64
TALL = 16  # a vocabulary has over this many times more rows than columns


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Up to twice as fast as F.linear on a CPU, when decoding and when making logits."""
    if x.is_cpu and not torch.compiler.is_compiling():
        return _by_shape(x, weight, bias)
    if x.is_cpu and _plain(x):
        return _opaque(x, weight, bias)
    return F.linear(x, weight, bias)


def _by_shape(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if (len(x) == 1 or len(weight) > TALL * x.shape[1]) and _suits_onednn(x):
        return F.linear(x.to_mkldnn(), weight, bias).to_dense()
    if len(x) <= FEW_ROWS:
        # BLAS repacks the matrix on its right at every call, so put the small one there.
        result = weight @ x.T if bias is None else torch.addmm(bias[:, None], weight, x.T)
        return result.T.contiguous()
    return F.linear(x, weight, bias)


def _plain(x: Tensor) -> bool:
    return x.dtype == torch.float32 and not torch.is_grad_enabled()


def _suits_onednn(x: Tensor) -> bool:
    """bf16 goes there anyway, and autograd is not at home in its layout."""
    return _plain(x) and x.numel() > 0 and torch.backends.mkldnn.is_available()


# The compiler would make a graph for each choice by shape. It calls this without looking inside.
_opaque = torch.library.custom_op("minirlhf::linear", _by_shape, mutates_args=())
_opaque.register_fake(F.linear)
