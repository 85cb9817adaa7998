import pytest
import torch
from hard_inputs import ROUNDING, image
from support import relative_error

from sddm_fast import ops


@pytest.mark.parametrize(
    "shape, groups, kind, dtype",
    [
        ((2, 96, 5, 7), 32, "normal", torch.float32),
        ((1, 24, 19, 23), 4, "large mean", torch.float32),
        ((2, 36, 3, 3), 3, "strided", torch.float32),
        ((1, 64, 66, 65), 8, "normal", torch.float32),
        ((1, 5, 1, 2), 1, "normal", torch.float32),
        ((2, 32, 6, 6), 8, "normal", torch.float16),
        ((2, 32, 6, 6), 8, "normal", torch.bfloat16),
    ],
)
def test_forward_and_gradients_match_autograd(network_backend, shape, groups, kind, dtype):
    inputs = [image(kind, shape).to(dtype), *torch.randn(2, *shape[:2])]
    gradient = torch.randn(shape).to(dtype)

    def results(name, x, gain, shift):
        leaves = [value.detach().requires_grad_() for value in (x, gain, shift)]
        out = name.group_norm_silu(leaves[0], groups, *leaves[1:])
        return out, *torch.autograd.grad(out, leaves, gradient.to(out.dtype))

    tolerance = 2e-4 if kind == "large mean" else max(1e-5, ROUNDING[dtype])
    exact = results(ops, *(value.double() for value in inputs))
    for found, wanted in zip(results(network_backend, *inputs), exact, strict=True):
        assert relative_error(found, wanted) < tolerance


def test_a_flat_image_gives_the_shift(network_backend):
    shift = torch.randn(1, 6)
    out = network_backend.group_norm_silu(torch.full((1, 6, 4, 4), 2.0), 2, shift, shift)
    assert relative_error(out[..., 0, 0], torch.nn.functional.silu(shift)) < 1e-4
