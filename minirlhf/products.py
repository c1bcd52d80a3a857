"""x W^T + b, by whichever route is fastest for the shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_ROWS = 64
TALL = 16  # a vocabulary has over this many times more rows than columns


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Up to twice as fast as F.linear on a CPU, when decoding and when making logits."""
    if not x.is_cpu or torch.compiler.is_compiling():  # where a choice by size needs more graphs
        return F.linear(x, weight, bias)
    if (len(x) == 1 or len(weight) > TALL * x.shape[1]) and _suits_onednn(x):
        return F.linear(x.to_mkldnn(), weight, bias).to_dense()
    if len(x) <= FEW_ROWS:
        # BLAS repacks the matrix on its right at every call, so put the small one there.
        result = weight @ x.T if bias is None else torch.addmm(bias[:, None], weight, x.T)
        return result.T.contiguous()
    return F.linear(x, weight, bias)


def _suits_onednn(x: Tensor) -> bool:
    """bf16 goes there anyway, and autograd is not at home in its layout."""
    plain = x.dtype == torch.float32 and x.numel() > 0 and not torch.is_grad_enabled()
    return plain and torch.backends.mkldnn.is_available()
