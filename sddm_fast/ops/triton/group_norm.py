"""Channels-last GroupNorm with SiLU. A program takes a part of an image's pixels and some channels,
so that even one image fills the GPU; the parts' sums are joined in a second, small step."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from sddm_fast.ops.triton.blocks import read
from sddm_fast.ops.triton.launch import dense, launch

_TILE, _MOST_PARTS = 2048, 128


@dataclass(frozen=True)
class Parts:
    pixels: int
    channels: int
    members: int  # channels in a group
    tile_pixels: int
    tile_channels: int
    strips: int  # of channels
    tiles: int  # in a part
    count: int  # parts of an image


def _parts(x: Tensor, groups: int) -> tuple[Parts, int]:
    pixels, channels = x.shape[1] * x.shape[2], x.shape[3]
    wide = min(triton.next_power_of_2(channels), 64)
    tiles = triton.cdiv(pixels, _TILE // wide * _MOST_PARTS)
    count, strips = triton.cdiv(pixels, _TILE // wide * tiles), triton.cdiv(channels, wide)
    parts = Parts(pixels, channels, channels // groups, _TILE // wide, wide, strips, tiles, count)
    return parts, len(x) * count * strips


@triton.jit
def _place(P: tl.constexpr) -> tl.tuple:
    """The program's image, its part, and its channels as a row."""
    index = tl.program_id(0) // P.strips
    channel = tl.program_id(0) % P.strips * P.tile_channels + tl.arange(0, P.tile_channels)[None, :]
    return (index // P.count).to(tl.int64), index % P.count, channel


@triton.jit
def _tile(tile: tl.tensor, P: tl.constexpr) -> tl.tuple:
    image, part, channel = _place(P)
    pixel = (part * P.tiles + tile) * P.tile_pixels + tl.arange(0, P.tile_pixels)[:, None]
    return (image * P.pixels + pixel) * P.channels + channel, (pixel < P.pixels) & (
        channel < P.channels
    )


@triton.jit
def _of_channels(table: tl.tensor, SHARING: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """This program's row of a table in which SHARING channels have one entry."""
    image, _, channel = _place(P)
    return read(table, image * (P.channels // SHARING) + channel // SHARING, channel < P.channels)


@triton.jit
def _store_sums(sums: tl.tensor, first: tl.tensor, second: tl.tensor, P: tl.constexpr) -> None:
    image, part, channel = _place(P)
    at = (image * P.count + part) * 2 * P.channels + channel
    tl.store(sums + at, first, channel < P.channels)
    tl.store(sums + at + P.channels, second, channel < P.channels)


@triton.jit
def _part_size(part: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return tl.minimum(P.pixels - part * (P.tiles * P.tile_pixels), P.tiles * P.tile_pixels).to(
        tl.float32
    )


@triton.jit
def part_moments_kernel(x: tl.tensor, sums: tl.tensor, P: tl.constexpr) -> None:
    """Each channel's mean and squares, summed about the first tile's mean."""
    _, part, _ = _place(P)
    count = _part_size(part, P)
    at, mask = _tile(0, P)
    pivot = tl.sum(read(x, at, mask), 0, keep_dims=True) / tl.minimum(count, P.tile_pixels)
    first, second = tl.zeros(at.shape, tl.float32), tl.zeros(at.shape, tl.float32)
    for tile in range(P.tiles):
        at, mask = _tile(tile, P)
        gap = tl.where(mask, read(x, at, mask) - pivot, 0.0)
        first += gap
        second += gap * gap
    offset = tl.sum(first, 0, keep_dims=True) / count
    _store_sums(
        sums, pivot + offset, tl.sum(second, 0, keep_dims=True) - count * offset * offset, P
    )


@triton.jit
def group_moments_kernel(
    sums: tl.tensor,
    mean: tl.tensor,
    inverse_std: tl.tensor,
    epsilon: tl.tensor,
    PARTS: tl.constexpr,
    P: tl.constexpr,
) -> None:
    first_channel = tl.program_id(0).to(tl.int64) * P.members
    part = tl.arange(0, PARTS)
    at = (
        first_channel // P.channels * P.count + part
    ) * 2 * P.channels + first_channel % P.channels
    real = part < P.count
    share = tl.where(real, _part_size(part, P), 0.0).to(tl.float64) / P.pixels / P.members
    first, second = tl.zeros((PARTS,), tl.float64), tl.zeros((PARTS,), tl.float64)
    for member in range(P.members):
        level = read(sums, at + member, real).to(tl.float64)
        squares = read(sums, at + P.channels + member, real).to(tl.float64)
        first += share * level
        second += share * level * level + squares / P.pixels / P.members
    level = tl.sum(first)
    tl.store(mean + tl.program_id(0), level)
    tl.store(
        inverse_std + tl.program_id(0),
        1 / tl.sqrt(tl.maximum(tl.sum(second) - level * level, 0.0) + epsilon),
    )


@triton.jit
def _lanes(tables: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """Gain, shift, mean and inverse standard deviation, for this program's channels."""
    return (
        _of_channels(tables[0], 1, P),
        _of_channels(tables[1], 1, P),
        _of_channels(tables[2], P.members, P),
        _of_channels(tables[3], P.members, P),
    )


@triton.jit
def _normalise(x: tl.tensor, lanes: tl.tuple) -> tl.tuple:
    """Before and after the gain and shift."""
    normal = (x - lanes[2]) * lanes[3]
    return normal, normal * lanes[0] + lanes[1]


@triton.jit
def _through_silu(gradient: tl.tensor, z: tl.tensor) -> tl.tensor:
    s = tl.sigmoid(z)
    return gradient * s * (1 + z * (1 - s))


@triton.jit
def activate_kernel(x: tl.tensor, tables: tl.tuple, out: tl.tensor, P: tl.constexpr) -> None:
    lanes = _lanes(tables, P)
    for tile in range(P.tiles):
        at, mask = _tile(tile, P)
        _, z = _normalise(read(x, at, mask), lanes)
        tl.store(out + at, z * tl.sigmoid(z), mask)


@triton.jit
def part_gradients_kernel(
    x: tl.tensor, gradient: tl.tensor, tables: tl.tuple, sums: tl.tensor, P: tl.constexpr
) -> None:
    lanes = _lanes(tables, P)
    of_gain = tl.zeros(_tile(0, P)[0].shape, tl.float32)
    of_shift = tl.zeros_like(of_gain)
    for tile in range(P.tiles):
        at, mask = _tile(tile, P)
        normal, z = _normalise(read(x, at, mask), lanes)
        inner = _through_silu(read(gradient, at, mask), z)
        of_gain += inner * normal
        of_shift += inner
    _store_sums(sums, tl.sum(of_gain, 0, keep_dims=True), tl.sum(of_shift, 0, keep_dims=True), P)


@triton.jit
def input_gradient_kernel(
    x: tl.tensor,
    gradient: tl.tensor,
    tables: tl.tuple,
    slopes: tl.tensor,
    levels: tl.tensor,
    out: tl.tensor,
    P: tl.constexpr,
) -> None:
    lanes = _lanes(tables, P)
    slope, level = _of_channels(slopes, P.members, P), _of_channels(levels, P.members, P)
    for tile in range(P.tiles):
        at, mask = _tile(tile, P)
        normal, z = _normalise(read(x, at, mask), lanes)
        inner = _through_silu(read(gradient, at, mask), z)
        tl.store(out + at, (inner * lanes[0] - level - slope * normal) * lanes[3], mask)


def norm_forward(
    x: Tensor, gain: Tensor, shift: Tensor, groups: int, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, out = dense(x), x.new_empty(x.shape)
    parts, programs = _parts(x, groups)
    sums = gain.new_empty((len(x), parts.count, 2, parts.channels))
    mean, inverse_std = gain.new_empty((len(x), groups)), gain.new_empty((len(x), groups))
    launch(part_moments_kernel, programs, x, sums, parts)
    launch(group_moments_kernel, mean.numel(), sums, mean, inverse_std, epsilon, _MOST_PARTS, parts)
    launch(activate_kernel, programs, x, (gain, shift, mean, inverse_std), out, parts)
    return out, mean, inverse_std


def norm_backward(
    gradient: Tensor, x: Tensor, gain: Tensor, shift: Tensor, mean: Tensor, inverse_std: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    x, gradient, tables = dense((x, gradient, (gain, shift, mean, inverse_std)))
    parts, programs = _parts(x, mean.shape[1])
    sums, out = gain.new_empty((len(x), parts.count, 2, parts.channels)), torch.empty_like(x)
    launch(part_gradients_kernel, programs, x, gradient, tables, sums, parts)
    sums = sums.sum(1)
    slopes, levels = (
        (sums * gain[:, None]).unflatten(2, (-1, parts.members)).mean(3) / parts.pixels
    ).unbind(1)
    launch(input_gradient_kernel, programs, x, gradient, tables, slopes, levels, out, parts)
    return out, sums[:, 0].clone(), sums[:, 1].clone()
