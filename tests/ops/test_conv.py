import random

import pytest
import torch
import torch.nn.functional as F
from support import relative_error

from sddm_fast.models.layer import resampled
from sddm_fast.ops import native
from sddm_fast.ops.conv import HALVE, Activation, DifferentiableConv, PackedWeight, fused_conv


@pytest.mark.parametrize(
    "backend", [f"cpu-{name}" for name in native.INSTRUCTION_SETS], indirect=True
)
@pytest.mark.parametrize("threads", [1, 3])
def test_random_layers_match_float64(backend, threads, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    pick = random.Random(threads).choice
    for _ in range(60):
        resample, kernel, images, outputs = (
            pick(range(3)),
            pick([1, 3, 3]),
            pick([1, 3]),
            pick([1, 6, 32, 50]),
        )
        widths, sides = (
            pick([[3], [48], [16, 20], [32, 16], [9, 3]]),
            [pick([1, 2, 5, 8, 21]) + (resample == HALVE) for _ in "hw"],
        )
        channels, offset = sum(widths), pick([0, 100])
        groups = pick([0, 1, channels // 3]) if sides[0] * sides[1] > 4 else 0
        sources = [torch.randn(images, width, *sides) + offset * bool(groups) for width in widths]
        weight, bias = torch.randn(outputs, channels, kernel, kernel), torch.randn(images, outputs)
        activation = Activation(
            groups, 1e-5, *torch.randn(2, images, channels), pick([True, False])
        )

        x = torch.cat(sources, 1).double()
        x = F.group_norm(x, groups) if groups else x
        x = x * activation.gain[..., None, None] + activation.shift[..., None, None]
        x = resampled(F.silu(x) if activation.silu else x, resample)
        wanted = F.conv2d(x, weight.double(), padding=kernel // 2) + bias[..., None, None]
        residual = pick(
            [None, torch.randn(wanted.shape).contiguous(memory_format=torch.channels_last)]
        )
        wanted = wanted if residual is None else wanted + residual
        found = fused_conv(
            sources,
            weight,
            PackedWeight(),
            bias,
            activation,
            resample,
            residual,
            pick([True, False]),
        )
        assert relative_error(found, wanted) < 2e-5


@pytest.mark.skipif(not native.INSTRUCTION_SETS, reason="the kernels were not built")
@pytest.mark.parametrize("kernel, sides", [(3, (9, 22)), (3, (1, 3)), (1, (5, 4))])
def test_gradients_match_float64(kernel, sides):
    shapes = [(2, 7, *sides), (20, 7, kernel, kernel), (20,)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    gradient = torch.randn(2, 20, *sides)
    found = torch.autograd.grad(DifferentiableConv.apply(*inputs), inputs, gradient)
    exact = F.conv2d(*(x.double() for x in inputs), padding=kernel // 2)
    for ours, wanted in zip(found, torch.autograd.grad(exact, inputs, gradient), strict=True):
        assert relative_error(ours, wanted) < 1e-5
