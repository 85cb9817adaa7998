"""Channels-last GroupNorm with SiLU, for training: layer.py's passes, and their gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sddm_fast.ops.constants import KEEP_SIZE, sums_shape
from sddm_fast.ops.triton.blocks import read
from sddm_fast.ops.triton.launch import dense, launch, run_time, size_of
from sddm_fast.ops.triton.layer import activate, map_sums
from sddm_fast.ops.triton.maps import (
    channels_of,
    lane,
    offsets,
    part_size,
    parts_of,
    place,
    store_sums,
    tile,
)


@triton.jit
def _of_group(table: tl.tensor, grouping: tl.tensor, P: tl.tuple) -> tl.tensor:
    image, _, channel = place(P)
    members = size_of(grouping)
    at = image * (channels_of(P) // members) + channel // members
    return read(table, at, channel < channels_of(P))


@triton.jit
def _lanes(tables: tl.tuple, grouping: tl.tensor, P: tl.tuple) -> tl.tuple:
    """Gain, shift, mean and inverse standard deviation, for this program's channels."""
    return (
        lane(tables[0], channels_of(P), P),
        lane(tables[1], channels_of(P), P),
        _of_group(tables[2], grouping, P),
        _of_group(tables[3], grouping, P),
    )


@triton.jit
def _before_silu(x: tl.tensor, gradient: tl.tensor, lanes: tl.tuple) -> tl.tuple:
    """The normalised input, and the gradient at SiLU's."""
    normal = (x - lanes[2]) * lanes[3]
    z = normal * lanes[0] + lanes[1]
    s = tl.sigmoid(z)
    return normal, gradient * s * (1 + z * (1 - s))


@triton.jit
def part_gradients_kernel(
    x: tl.tensor,
    gradient: tl.tensor,
    tables: tl.tuple,
    sums: tl.tensor,
    grouping: tl.tensor,
    P: tl.tuple,
) -> None:
    lanes = _lanes(tables, grouping, P)
    of_gain = tl.zeros((P.TALL, P.WIDE), tl.float32)
    of_shift = tl.zeros_like(of_gain)
    for start in range(0, part_size(P), P.TALL):
        pixel, mask = tile(start, P)
        at = offsets(pixel, P)
        normal, inner = _before_silu(read(x, at, mask), read(gradient, at, mask), lanes)
        of_gain += inner * normal
        of_shift += inner
    store_sums(sums, tl.sum(of_gain, 0, keep_dims=True), tl.sum(of_shift, 0, keep_dims=True), P)


@triton.jit
def input_gradient_kernel(
    x: tl.tensor,
    gradient: tl.tensor,
    tables: tl.tuple,
    slopes: tl.tensor,
    levels: tl.tensor,
    out: tl.tensor,
    grouping: tl.tensor,
    P: tl.tuple,
) -> None:
    lanes = _lanes(tables, grouping, P)
    slope, level = _of_group(slopes, grouping, P), _of_group(levels, grouping, P)
    for start in range(0, part_size(P), P.TALL):
        pixel, mask = tile(start, P)
        at = offsets(pixel, P)
        normal, inner = _before_silu(read(x, at, mask), read(gradient, at, mask), lanes)
        tl.store(out + at, (inner * lanes[0] - level - slope * normal) * lanes[3], mask)


def norm_forward(
    x: Tensor, gain: Tensor, shift: Tensor, groups: int, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    x = dense(x)
    out, _, mean, inverse_std = activate(
        [x], [map_sums(x)], [], gain, shift, None, groups, epsilon, True, KEEP_SIZE, False
    )
    return out, mean, inverse_std


def norm_backward(
    gradient: Tensor, x: Tensor, gain: Tensor, shift: Tensor, mean: Tensor, inverse_std: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    x, gradient, tables = dense((x, gradient, (gain, shift, mean, inverse_std)))
    (parts, programs), members = parts_of(x), x.shape[3] // mean.shape[1]
    sizes = (*run_time(members), parts)
    sums, out = gain.new_empty(sums_shape(x)), torch.empty_like(x)
    launch(part_gradients_kernel, programs, x, gradient, tables, sums, *sizes)
    sums = sums.sum(1)
    slopes, levels = (
        (sums * gain[:, None]).unflatten(2, (-1, members)).mean(3) / (x.shape[1] * x.shape[2])
    ).unbind(1)
    launch(input_gradient_kernel, programs, x, gradient, tables, slopes, levels, out, *sizes)
    return out, sums[:, 0].clone(), sums[:, 1].clone()
