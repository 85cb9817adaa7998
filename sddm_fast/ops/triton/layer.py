"""All that lies between two convolutions, in two passes over the map.

`finish` adds the bias and the residual to a convolution's output, and sums its moments on the way.
`activate` normalises, joins and resamples its sources for the next convolution.
"""

import triton
import triton.language as tl
from torch import Tensor

from sddm_fast.ops import constants
from sddm_fast.ops.triton.blocks import read
from sddm_fast.ops.triton.launch import dense, launch, run_time, size_of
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

PARTS = tl.constexpr(constants.MOST_PARTS)
DOUBLE, HALVE = tl.constexpr(constants.DOUBLE), tl.constexpr(constants.HALVE)


@triton.jit
def finish_kernel(
    x: tl.tensor,
    biases: tl.tuple,
    residual: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    COARSE_RESIDUAL: tl.constexpr,
    P: tl.tuple,
) -> None:
    """Each channel's mean and squares in this part, summed about the first tile's mean."""
    image, _, channel = place(P)
    bias = tl.zeros((1, P.WIDE), tl.float32)
    for k in tl.static_range(len(biases)):
        bias += lane(biases[k][0], biases[k][1], P)
    count, pivot = part_size(P), tl.zeros_like(bias)
    first, second = tl.zeros((P.TALL, P.WIDE), tl.float32), tl.zeros((P.TALL, P.WIDE), tl.float32)
    for start in range(0, count, P.TALL):
        pixel, mask = tile(start, P)
        at = offsets(pixel, P)
        y = read(x, at, mask) + bias
        if COARSE_RESIDUAL:
            width = size_of(P.width)
            below = pixel // (2 * width) * (width // 2) + pixel % width // 2
            below = (image * (size_of(P.pixels) // 4) + below) * channels_of(P) + channel
            y += read(residual, below, mask)
        elif residual is not None:
            y += read(residual, at, mask)
        if out is not None:
            y = y.to(out.dtype.element_ty)
            tl.store(out + at, y, mask)
            y = y.to(tl.float32)
        if start == 0:
            pivot = tl.sum(tl.where(mask, y, 0.0), 0, keep_dims=True) / tl.minimum(count, P.TALL)
        gap = tl.where(mask, y - pivot, 0.0)
        first += gap
        second += gap * gap
    offset = tl.sum(first, 0, keep_dims=True) / count
    store_sums(sums, pivot + offset, tl.sum(second, 0, keep_dims=True) - count * offset * offset, P)


@triton.jit
def _sum_of(tables: tl.tuple, image: tl.tensor, channel: tl.tensor, real: tl.tensor) -> tl.tensor:
    total = tl.zeros(channel.shape, tl.float32)
    for k in tl.static_range(len(tables)):
        total += read(tables[k][0], image * tables[k][1] + channel, real)
    return total


@triton.jit
def _part_sums(
    sums: tl.tuple, row: tl.tensor, channel: tl.tensor, real: tl.tensor, WHICH: tl.constexpr
) -> tl.tensor:
    """(parts, channels) of the joined sources' means or squares."""
    found = tl.zeros(real.shape, tl.float32)
    for k in tl.static_range(len(sums)):
        channels = size_of(sums[k][1])
        mask = real & (channel >= 0) & (channel < channels)
        found += read(sums[k][0], (row * 2 + WHICH) * channels + channel, mask)
        channel -= channels
    return found


@triton.jit
def affine_kernel(
    table: tl.tensor,
    sums: tl.tuple,
    biases: tl.tuple,
    gains: tl.tuple,
    shifts: tl.tuple,
    scale_shift: tl.tensor,
    mean: tl.tensor,
    inverse_std: tl.tensor,
    epsilon: tl.tensor,
    sizes: tl.tuple,
    AT_ONCE: tl.constexpr,
) -> None:
    """Joins a group's moments, and writes its channels' centre, gain and shift to (3, B, C)."""
    pixels, span = size_of(sizes[0]), size_of(sizes[1])
    members, groups = size_of(sizes[2]), size_of(sizes[3])
    image, channels = (tl.program_id(0) // groups).to(tl.int64), members * groups
    lowest, index = tl.program_id(0) % groups * members, tl.arange(0, AT_ONCE)[None, :]
    level, scale = 0.0, 1.0
    if len(sums) > 0:
        part = tl.arange(0, PARTS)[:, None]
        row = image * tl.cdiv(pixels, span) + part
        count = tl.minimum(tl.maximum(pixels - part * span, 0), span).to(tl.float32)
        for ABOUT_MEAN in tl.static_range(2):
            total = tl.zeros((PARTS, AT_ONCE), tl.float32)
            for start in range(0, members, AT_ONCE):
                channel, real = lowest + start + index, start + index < members
                gap = _part_sums(sums, row, channel, real & (count > 0), 0)
                gap = tl.where(real, gap + _sum_of(biases, image, channel, real) - level, 0.0)
                if ABOUT_MEAN:
                    total += count * gap * gap + _part_sums(
                        sums, row, channel, real & (count > 0), 1
                    )
                else:
                    total += count * gap
            if ABOUT_MEAN:
                scale = 1 / tl.sqrt(tl.maximum(tl.sum(total), 0.0) / pixels / members + epsilon)
            else:
                level = tl.sum(total) / pixels / members
        tl.store(mean + tl.program_id(0), level)
        tl.store(inverse_std + tl.program_id(0), scale)
    for start in range(0, members, AT_ONCE):
        channel, real = lowest + start + index, start + index < members
        gain = _sum_of(gains, image, channel, real) + (len(gains) == 0)
        shift = _sum_of(shifts, image, channel, real)
        if scale_shift is not None:
            stretch = 1 + read(scale_shift, image * 2 * channels + channel, real)
            gain *= stretch
            shift = shift * stretch + read(scale_shift, (image * 2 + 1) * channels + channel, real)
        at, plane = image * channels + channel, tl.num_programs(0) * members
        tl.store(table + at, level - _sum_of(biases, image, channel, real), real)
        tl.store(table + plane + at, gain * scale, real)
        tl.store(table + 2 * plane + at, shift, real)


@triton.jit
def activate_kernel(
    x: tl.tensor,
    tables: tl.tuple,
    out: tl.tensor,
    raw: tl.tensor,
    joined: tl.tuple,
    SILU: tl.constexpr,
    RESAMPLE: tl.constexpr,
    P: tl.tuple,
) -> None:
    """Writes x's channels of `out`, and of `raw` as they came. P is the smaller map's."""
    image, _, channel = place(P)
    channels, before = size_of(joined[0]) * P.VECTOR, (size_of(joined[1]) - 1) * P.VECTOR
    centre, gain = lane(tables[0] + before, channels, P), lane(tables[1] + before, channels, P)
    shift, width = lane(tables[2] + before, channels, P), size_of(P.width)
    READS: tl.constexpr = 4 if RESAMPLE == HALVE else 1
    WRITES: tl.constexpr = 4 if RESAMPLE == DOUBLE else 1
    for start in range(0, part_size(P), P.TALL):
        pixel, mask = tile(start, P)
        coarse = image * size_of(P.pixels) + pixel
        fine = 4 * coarse - 2 * (pixel % width)  # the top left of its four
        y, same = tl.zeros(mask.shape, tl.float32), tl.zeros(mask.shape, tl.float32)
        for k in tl.static_range(READS):
            source = fine + k // 2 * 2 * width + k % 2 if READS == 4 else coarse
            value = read(x, source * channels_of(P) + channel, mask)
            z = (value - centre) * gain + shift
            y += (z * tl.sigmoid(z) if SILU else z) / READS
            same += value / READS
        for k in tl.static_range(WRITES):
            target = fine + k // 2 * 2 * width + k % 2 if WRITES == 4 else coarse
            tl.store(out + target * channels + before + channel, y, mask)
            if raw is not None:
                tl.store(raw + target * channels + before + channel, same, mask)


def _rows(*tables: Tensor | None) -> tuple:
    """Each (C,) or (B, C) table with the step from one image's row to the next."""
    return tuple((t, t.shape[1] if t.ndim == 2 else 0) for t in tables if t is not None)


def _finish(x: Tensor, biases: list[Tensor], residual: Tensor | None, out: Tensor | None) -> Tensor:
    parts, programs = parts_of(x)
    sums = x.new_empty(constants.sums_shape(x), dtype=constants.statistics_dtype(x))
    coarse = residual is not None and residual.shape != x.shape
    launch(finish_kernel, programs, x, _rows(*biases), residual, out, sums, coarse, parts)
    return sums


def map_sums(x: Tensor) -> Tensor:
    return _finish(x, [], None, None)


def finish(x: Tensor, biases: list[Tensor], residual: Tensor | None) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape)
    return out, _finish(x, biases, residual, out)


def activate(
    sources: list[Tensor],
    sums: list[Tensor],
    biases: list[Tensor],
    gain: Tensor | None,
    shift: Tensor | None,
    scale_shift: Tensor | None,
    groups: int,
    epsilon: float,
    silu: bool,
    resample: int,
    keep_raw: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, shape = sources[0], constants.activated_shape(sources, resample)
    channels, pixels = shape[3], x.shape[1] * x.shape[2]
    table = x.new_empty((3, len(x), channels), dtype=constants.statistics_dtype(x))
    mean, inverse_std = table.new_empty((len(x), groups)), table.new_empty((len(x), groups))
    groups = groups or 1
    launch(
        affine_kernel,
        len(x) * groups,
        *(table, tuple((part, *run_time(part.shape[3])) for part in sums)),
        *(_rows(*biases), _rows(gain), _rows(shift), scale_shift, mean, inverse_std, epsilon),
        tuple(run_time(pixels, constants.span_of(pixels), channels // groups, groups)),
        8 if sums else 128,
    )
    out, raw, before = x.new_empty(shape), x.new_empty(shape if keep_raw else 0), 0
    for source in dense(tuple(sources)):
        shrink = 2 if resample == constants.HALVE else 1
        parts, programs = parts_of(source, shrink, channels - source.shape[3])
        joined = run_time(channels // parts.VECTOR.value, before // parts.VECTOR.value + 1)
        rest = (raw if keep_raw else None, tuple(joined), silu, resample, parts)
        launch(activate_kernel, programs, source, tuple(table), out, *rest)
        before += source.shape[3]
    return out, raw, mean, inverse_std
