"""The Triton passes between a GPU's convolutions, against plain PyTorch in float64."""

import plain_layer
import pytest
import torch
from hard_inputs import ROUNDING, image
from support import relative_error
from torch.utils._pytree import tree_map_only

from sddm_fast import InputError
from sddm_fast.ops import backends, layer
from sddm_fast.ops.constants import DOUBLE, HALVE, KEEP_SIZE

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def both(op, *arguments):
    on_device = tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), arguments)
    exact = tree_map_only(torch.Tensor, lambda x: x.cpu().double(), arguments)
    return getattr(backends.kernels("triton"), op)(*on_device), getattr(plain_layer, op)(*exact)


@pytest.mark.parametrize(
    "sides, channels, groups, resample, kind, dtype",
    [
        ((7, 5), (3,), 1, KEEP_SIZE, "strided", torch.float32),
        ((12, 22), (72, 20), 2, KEEP_SIZE, "large mean", torch.float32),  # parts, strips
        ((18, 30), (8, 16), 3, HALVE, "normal", torch.float32),
        ((3, 5), (6,), 2, DOUBLE, "unaligned", torch.float32),
        ((4, 6), (16, 8), 1, HALVE, "normal", torch.float16),
        ((4, 6), (16,), 1, DOUBLE, "normal", torch.bfloat16),
        ((2, 2), (130,), 0, KEEP_SIZE, "normal", torch.float32),
    ],
)
def test_triton_passes_match_float64(sides, channels, groups, resample, kind, dtype):
    tolerance = 2e-4 if kind == "large mean" else max(1e-5, 2 * ROUNDING[dtype])
    sources, sums = [], []
    for count, zoom in zip(channels, (1, 2), strict=False):
        x = image(kind, (2, *sides, count)).to(dtype)
        residual = torch.randn(2, sides[0] // zoom, sides[1] // zoom, count).to(dtype)
        found, wanted = both("finish", x, [torch.randn(count), torch.randn(2, count)], residual)
        assert relative_error(found[0], wanted[0]) < tolerance
        sources.append(found[0])
        sums.append(found[1])

    total = sum(channels)
    gain, shift = torch.randn(2, total) if groups else (None, None)
    tables = [torch.randn(2, total)], gain, shift, torch.randn(2, 2 * total).to(dtype)
    options = groups, 1e-5, True, resample, True
    found, wanted = both("activate", sources, sums if groups else [], *tables, *options)
    for ours, exact in zip(found[:2], wanted, strict=False):
        assert ours.shape == exact.shape and relative_error(ours, exact) < tolerance


def test_maps_that_do_not_fit_are_refused():
    x, norm = torch.zeros(1, 4, 6, 5), torch.nn.GroupNorm(1, 4)
    for call in (
        lambda: layer.finish(x, [torch.zeros(3)]),
        lambda: layer.finish(x, [], torch.zeros(1, 4, 3, 2)),
        lambda: layer.activate([x, x], [], norm, None, True, KEEP_SIZE),
        lambda: layer.activate([x, x[:, :, 1:]], [], None, None, True, KEEP_SIZE),
        lambda: layer.activate([x], [], norm, torch.zeros(1, 4), True, KEEP_SIZE),
        lambda: layer.activate([x], [], norm, None, True, HALVE),
    ):
        with pytest.raises(InputError, match="does not fit"):
            call()
