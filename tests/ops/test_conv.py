import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import relative_error

from sddm_fast.models.layer import resampled
from sddm_fast.ops import native
from sddm_fast.ops.conv import (
    HALVE,
    Activation,
    DifferentiableConv,
    PackedWeight,
    frozen,
    fused_conv,
)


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


@pytest.mark.skipif(not native.INSTRUCTION_SETS, reason="the kernels were not built")
def test_threads_that_share_weights_get_the_serial_results():
    weight, bias, cache = torch.randn(48, 48, 3, 3), torch.randn(48), PackedWeight()
    inputs = [torch.randn(1, 48, side, side) for side in (4, 16, 40)]  # each has its own form

    def convolve(index):
        with frozen() if index % 2 else nullcontext():
            return fused_conv([inputs[index % 3]], weight, cache, bias, Activation())

    serial = [convolve(index) for index in range(3)]
    with ThreadPoolExecutor(4) as pool:
        for index, found in enumerate(pool.map(convolve, range(500))):
            assert torch.equal(found, serial[index % 3])


@pytest.mark.skipif(not native.INSTRUCTION_SETS, reason="the kernels were not built")
def test_one_frozen_thread_does_not_hide_new_weights_from_another():
    weight, x, cache = torch.randn(8, 8, 3, 3), torch.randn(1, 8, 4, 4), PackedWeight()

    def convolve():
        return fused_conv([x], weight, cache, torch.zeros(8), Activation())

    with frozen(), ThreadPoolExecutor(1) as pool:
        before = convolve()
        weight.data.neg_()
        assert torch.equal(pool.submit(convolve).result(), -before)
