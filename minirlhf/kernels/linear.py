"""x W^T + b, by whichever route is fastest for the shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_ROWS = 64
TALL = 16  # a vocabulary has over this many times more rows than columns
LARGE = 2**16  # weights in a matrix that repays oneDNN's cost of setting up
WIDE = 4096  # inputs at which the convolution stops winning


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Two to four times as fast as F.linear on a CPU, when decoding and when making logits.

    Libraries repack the matrix on their right at every call, so the small one goes there.
    """
    if not x.is_cpu or torch.compiler.is_compiling():  # where a choice by size needs more graphs
        return F.linear(x, weight, bias)
    rows, (outputs, inputs) = len(x), weight.shape
    if rows and weight.numel() >= LARGE and _suits_onednn(x):
        if rows == 1:
            return F.linear(x.to_mkldnn(), weight, bias).to_dense()
        if inputs < WIDE and (4 < rows <= FEW_ROWS or outputs > TALL * inputs):
            result = _as_convolution(x, weight)
            return result if bias is None else result.add_(bias)
    if rows <= FEW_ROWS:
        result = weight @ x.T if bias is None else torch.addmm(bias[:, None], weight, x.T)
        return result.T.contiguous()
    return F.linear(x, weight, bias)


def _as_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """W is an image with a pixel for each output, and each row of x is a 1 x 1 filter.

    That kernel reads W where it lies, with no copy.
    """
    image = weight[None, :, None].permute(0, 3, 1, 2)  # [1, inputs, outputs, 1], channels last
    result = torch.mkldnn_convolution(image, x[:, :, None, None], None, (0, 0), (1, 1), (1, 1), 1)
    return result[0, :, :, 0].contiguous()


def _suits_onednn(x: Tensor) -> bool:
    """bf16 goes there anyway, and autograd is not at home in its layout."""
    plain = x.dtype == torch.float32 and not torch.is_grad_enabled()
    return plain and torch.backends.mkldnn.is_available()
