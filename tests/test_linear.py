import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from minirlhf.kernels.linear import linear

ROWS = st.sampled_from([0, 1, 2, 4, 5, 16, 23, 64, 65, 170])
SHAPES = st.sampled_from([(7, 5), (256, 256), (300, 511), (4099, 17), (1, 2**16)])


@given(ROWS, SHAPES, st.booleans(), st.booleans())
def test_every_route_gives_the_plain_product(rows, shape, biased, strided):
    draws = torch.manual_seed(0)
    x = torch.randn(rows, 2 * shape[1], generator=draws)
    x = x[:, ::2] if strided else x[:, : shape[1]].contiguous()
    weight = torch.randn(shape, generator=draws) / shape[1] ** 0.5
    bias = torch.randn(shape[0], generator=draws) if biased else None
    exact = F.linear(x.double(), weight.double(), bias.double() if biased else None).float()
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            result = linear(x, weight, bias)
        assert result.is_contiguous()
        assert_close(result, exact, atol=1e-4, rtol=0)
