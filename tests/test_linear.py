import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from minirlhf.kernels.linear import add_product, linear, prepack
from minirlhf.model import Linear

ROWS = st.sampled_from([0, 1, 2, 4, 5, 16, 23, 64, 65, 170])
SHAPES = st.sampled_from([(7, 5), (256, 256), (300, 511), (4099, 17), (1, 2**16)])


@given(ROWS, SHAPES, st.booleans(), st.booleans())
def test_every_route_gives_the_plain_product(rows, shape, biased, strided):
    draws = torch.manual_seed(0)
    x = torch.randn(rows, 2 * shape[1], generator=draws)
    x = x[:, ::2] if strided else x[:, : shape[1]].contiguous()
    weight = torch.randn(shape, generator=draws) / shape[1] ** 0.5
    bias = torch.randn(shape[0], generator=draws) if biased else None
    given = [tensor.requires_grad_() for tensor in (x, weight, bias) if tensor is not None]
    exact = F.linear(*(tensor.double() for tensor in given)).float()
    result, direction = linear(x, weight, bias), torch.randn(exact.shape, generator=draws) / 8
    assert result.is_contiguous()
    assert_close(result, exact, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(y, given, direction) for y in (result, exact)]
    assert_close(*gradients, atol=1e-4, rtol=0)

    layer = Linear(0, 0, bias=False)
    layer.weight.data = weight.detach()
    with torch.no_grad():
        prepack([layer])
        assert_close(linear(x, layer.weight, bias), exact, atol=1e-4, rtol=0)


@given(ROWS, SHAPES)
def test_a_product_is_added_in_place(rows, shape):
    draws = torch.manual_seed(0)
    total, a, b = (torch.randn(s, generator=draws) for s in [shape, *((rows, n) for n in shape)])
    expected = total + a.T @ b
    add_product(total, a, b)
    assert_close(total, expected, atol=1e-4, rtol=0)
