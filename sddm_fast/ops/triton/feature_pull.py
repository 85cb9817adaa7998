"""The feature energy in two launches, neither of which stores the feature map.

The first finds each block's feature moments, and from them the pull on an active feature, which is
slope * feature + level. The second computes the features again, tile by tile, and takes that pull
back to the pixels by gathering, so there are no atomics and the result is the same on every run.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sddm_fast.ops.reference.feature_pull import fold_reflection
from sddm_fast.ops.triton.blocks import (
    Tiling,
    block_count,
    blocks_at,
    chunks,
    coordinates,
    read,
    sizes_of,
    tiling,
)
from sddm_fast.ops.triton.launch import launch
from sddm_fast.ops.triton.moments import VARIANCE_FLOOR, standard_deviation

TAPS = tl.constexpr(32)  # three channels' 27 taps at a time, padded for the tensor cores
TALL, WIDE = tl.constexpr(8), tl.constexpr(16)  # features in a tile; a border of one is overlap
_MOMENT_FILTERS, _PULL_FILTERS, _MOMENT_PIXELS = 64, 32, 64


@triton.jit
def _reflect(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.where(index < 0, 1, tl.where(index >= size, size - 2, index))


@triton.jit
def _weights(
    filters: tl.tensor, f: tl.tensor, group: tl.tensor, C: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """(taps, filters) for one group of three channels."""
    tap = tl.arange(0, TAPS)[:, None]
    mask = (tap < 27) & (group * 27 + tap < C * 9) & (f < F)[None, :]
    return read(filters, f[None, :] * (C * 9) + group * 27 + tap, mask)


@triton.jit
def _convolve(
    images: tl.tensor,
    image: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    inside: tl.tensor,
    f: tl.tensor,
    C: tl.constexpr,
    F: tl.constexpr,
    G: tl.tuple,
) -> tl.tensor:
    """(pixels, filters), before the ReLU; y, x and inside are columns."""
    height, width, _, _ = sizes_of(G)
    tap = tl.arange(0, TAPS)[None, :]
    at = _reflect(y + tap % 9 // 3 - 1, height) * width + _reflect(x + tap % 3 - 1, width)
    total = tl.zeros((y.shape[0], f.shape[0]), tl.float32)
    for group in range((C + 2) // 3):
        channel = group * 3 + tap // 9
        real = inside & (tap < 27) & (channel < C)
        patches = read(images, (image * C + channel) * (height * width) + at, real)
        total = tl.dot(patches, _weights(filters, f, group, C, F), total, input_precision="tf32x3")
    return total + read(bias, f, f < F)[None, :]


@triton.jit
def feature_moments_kernel(
    images: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    std: tl.tensor,
    factors: tl.tensor,
    C: tl.constexpr,
    F: tl.constexpr,
    AT_ONCE: tl.constexpr,
    G: tl.tuple,
) -> None:
    """Writes the moments; or, given `factors`, reads them as targets and writes slope and level."""
    parts: tl.constexpr = (F + AT_ONCE - 1) // AT_ONCE
    index = (tl.program_id(0) // parts).to(tl.int64)
    image, block = index // block_count(G), (index % block_count(G)).to(tl.int32)
    f = tl.program_id(0) % parts * AT_ONCE + tl.arange(0, AT_ONCE)
    seen = tl.zeros((), tl.float32)
    own_mean, squares = tl.zeros((AT_ONCE,), tl.float32), tl.zeros((AT_ONCE,), tl.float32)
    bounds = blocks_at(tl.zeros((1, 1), tl.int32) + block, G)
    for chunk in range(chunks(G)):
        y, x, inside = coordinates(bounds, chunk, G)
        y, x, inside = tl.trans(y), tl.trans(x), tl.trans(inside)
        sums = _convolve(images, image, filters, bias, y, x, inside, f, C, F, G)
        features = tl.where(~inside | (sums < 0), 0.0, sums)
        count = tl.sum(inside.to(tl.float32))
        chunk_mean = tl.sum(features, 0) / tl.maximum(count, 1.0)
        u = tl.where(inside, features - chunk_mean[None, :], 0.0)
        gap, share = chunk_mean - own_mean, count / (seen + count)  # Chan et al.'s merge
        own_mean += gap * share
        squares += tl.sum(u * u, 0) + gap * gap * share * seen
        seen += count
    own_std = standard_deviation(squares, seen)
    slot = (image * F + f) * block_count(G) + block
    if factors is None:
        tl.store(mean + slot, own_mean, f < F)
        tl.store(std + slot, own_std, f < F)
    else:
        ratio = read(std, slot, f < F) / own_std
        slope = -2 * (1 - ratio) * (1 - ratio * VARIANCE_FLOOR / (own_std * own_std))
        level = -2 * (own_mean - read(mean, slot, f < F)) - slope * own_mean
        tl.store(factors + index * 2 * F + f, slope, f < F)
        tl.store(factors + (index * 2 + 1) * F + f, level, f < F)


@triton.jit
def feature_pull_kernel(
    images: tl.tensor,
    filters: tl.tensor,
    bias: tl.tensor,
    factors: tl.tensor,
    padded: tl.tensor,
    C: tl.constexpr,
    F: tl.constexpr,
    AT_ONCE: tl.constexpr,
    G: tl.tuple,
) -> None:
    """Writes the pull on three channels of the padded image."""
    height, width, rows, columns = sizes_of(G)
    across = tl.cdiv(width + 2, WIDE - 2)
    tiles = across * tl.cdiv(height + 2, TALL - 2)
    groups: tl.constexpr = (C + 2) // 3
    tile, group = tl.program_id(0) % tiles, tl.program_id(0) // tiles % groups
    image = (tl.program_id(0) // (tiles * groups)).to(tl.int64)
    pixel = tl.arange(0, TALL * WIDE)[:, None]
    y = tile // across * (TALL - 2) - 2 + pixel // WIDE
    x = tile % across * (WIDE - 2) - 2 + pixel % WIDE
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    row = ((y + 1).to(tl.int64) * rows - 1) // height
    column = ((x + 1).to(tl.int64) * columns - 1) // width
    line = ((image * rows + row) * columns + column) * 2 * F

    on_taps = tl.zeros((TALL * WIDE, TAPS), tl.float32)
    for first in range(0, F, AT_ONCE):
        f = first + tl.arange(0, AT_ONCE)
        sums = _convolve(images, image, filters, bias, y, x, inside, f, C, F, G)
        at, mask = line + f[None, :], inside & (f < F)[None, :]
        pull = tl.where(
            sums <= 0, 0.0, read(factors, at, mask) * sums + read(factors, at + F, mask)
        )
        on_taps = tl.dot(
            pull, tl.trans(_weights(filters, f, group, C, F)), on_taps, input_precision="tf32x3"
        )

    tap = tl.arange(0, TAPS)[None, :]
    neighbour = pixel - (tap % 9 // 3 - 1) * WIDE - (tap % 3 - 1)
    shares = tl.gather(on_taps, tl.minimum(tl.maximum(neighbour, 0), TALL * WIDE - 1), 0)
    own = (
        (pixel // WIDE % (TALL - 1) > 0)
        & (pixel % WIDE % (WIDE - 1) > 0)
        & (y <= height)
        & (x <= width)
    )
    for c in tl.static_range(3):
        at = ((image * C + group * 3 + c) * (height + 2) + y + 1) * (width + 2) + x + 1
        tl.store(
            padded + at,
            tl.sum(tl.where(tap // 9 == c, shares, 0.0), 1, keep_dims=True),
            own & (group * 3 + c < C),
        )


def _measure(
    x: Tensor, filters: Tensor, bias: Tensor, mean: Tensor, std: Tensor, factors: Tensor | None
) -> Tiling:
    g, _ = tiling(x, mean.shape[2], mean.shape[3], _MOMENT_PIXELS)
    at_once = _MOMENT_FILTERS // (1 if g.SIDE.value else 2)  # the general form needs more registers
    programs = len(x) * mean.shape[2] * mean.shape[3] * triton.cdiv(len(filters), at_once)
    arguments = (x, filters.float(), bias.float(), mean, std, factors)
    sizes = (x.shape[1], len(filters), at_once, g)
    launch(feature_moments_kernel, programs, *arguments, *sizes, maxnreg=255)
    return g


def feature_moments(
    x: Tensor, filters: Tensor, bias: Tensor, rows: int, columns: int
) -> tuple[Tensor, Tensor]:
    mean = x.new_empty((len(x), len(filters), rows, columns), dtype=torch.float32)
    std = torch.empty_like(mean)
    _measure(x, filters, bias, mean, std, None)
    return mean, std


def feature_pull(x: Tensor, filters: Tensor, bias: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    images, channels, height, width = x.shape
    factors = x.new_empty((images, *mean.shape[2:], 2, len(filters)), dtype=torch.float32)
    g = _measure(x, filters, bias, mean.float(), std.float(), factors)
    padded = factors.new_empty((images, channels, height + 2, width + 2))
    tiles = triton.cdiv(height + 2, TALL.value - 2) * triton.cdiv(width + 2, WIDE.value - 2)
    programs, sizes = (
        images * triton.cdiv(channels, 3) * tiles,
        (channels, len(filters), _PULL_FILTERS, g),
    )
    launch(
        feature_pull_kernel,
        programs,
        x,
        filters.float(),
        bias.float(),
        factors,
        padded,
        *sizes,
        warps=8,
    )
    return fold_reflection(padded).to(x.dtype)
