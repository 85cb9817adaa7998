"""Three launches: measure the tiles, mix each plane's tangents, advance the tiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sddm_fast.ops import coefficients, constants
from sddm_fast.ops.triton.blocks import (
    block_sum,
    chunks,
    count_of,
    offset,
    pixels,
    place,
    read,
    slots,
    tiling,
)
from sddm_fast.ops.triton.launch import dense, launch, run_time, size_of
from sddm_fast.ops.triton.min_norm import padded_size, solve_min_norm
from sddm_fast.ops.triton.moments import centre_of, centred, squares_of, standard_deviation
from sddm_fast.ops.triton.noise import normals, run_of, runs
from sddm_fast.ops.triton.project import fit_normal, tangent_of

_COLUMNS = coefficients.Coefficients(*map(tl.constexpr, range(coefficients.FIRST_RATIO)))
CLEAN_X, CLEAN_OUTPUT, CLIP_LOW, CLIP_HIGH, DRIFT_CLEAN, DRIFT_X = _COLUMNS[:6]
KEEP_X, KEEP_NORMAL, STEP_SIZE, SIGMA, SIGMA_SLOPE = _COLUMNS[6:11]
MEAN_SCALE, VARIANCE_SCALE, VARIANCE_FLOOR, TIMESTEP = _COLUMNS[11:]
FIRST_RATIO = tl.constexpr(coefficients.FIRST_RATIO)
NEGLIGIBLE = tl.constexpr(constants.NEGLIGIBLE_TANGENT**2)
STEP_STREAM = tl.constexpr(constants.STEP_STREAM)
_kernel = triton.jit(do_not_specialize_on_alignment=["row"])  # it is any row of a table


@triton.jit
def _drift(inputs: tl.tuple, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x, output, row = read(inputs[0], at, mask), read(inputs[1], at, mask), inputs[2]
    clean = x * tl.load(row + CLEAN_X) + output * tl.load(row + CLEAN_OUTPUT)
    low, high = tl.load(row + CLIP_LOW), tl.load(row + CLIP_HIGH)
    clean = tl.where(clean < low, low, tl.where(clean > high, high, clean))
    return clean * tl.load(row + DRIFT_CLEAN) + x * tl.load(row + DRIFT_X)


@triton.jit
def _fit(
    x: tl.tensor,
    vectors: tl.tuple,
    row: tl.tensor,
    plane: tl.tensor,
    block: tl.tuple,
    RADIAL: tl.constexpr,
    G: tl.tuple,
) -> tl.tuple:
    """`vectors` holds the network's output, then the pulls."""
    centre = centre_of(x, plane, block, G)
    squares = squares_of(x, centre, plane, block, G)
    fits = (fit_normal(x, centre, squares, _drift, (x, vectors[0], row), plane, block, RADIAL, G),)
    for k in tl.static_range(1, len(vectors)):
        fits += (fit_normal(x, centre, squares, read, vectors[k], plane, block, RADIAL, G),)
    return centre, squares, fits


@triton.jit
def _tangents(
    x: tl.tensor,
    vectors: tl.tuple,
    row: tl.tensor,
    centre: tl.tuple,
    fits: tl.tuple,
    at: tl.tensor,
    mask: tl.tensor,
) -> tl.tuple:
    u = centred(read(x, at, mask), centre)
    parts = (tangent_of(_drift((x, vectors[0], row), at, mask), u, fits[0]),)
    for k in tl.static_range(1, len(vectors)):
        parts += (tangent_of(read(vectors[k], at, mask), u, fits[k]),)
    return parts


@_kernel
def measure_kernel(
    x: tl.tensor,
    vectors: tl.tuple,
    row: tl.tensor,
    totals: tl.tensor,
    RADIAL: tl.constexpr,
    SIZE: tl.constexpr,
    G: tl.tuple,
) -> None:
    """A tile's totals: the tangents' Gram matrix, and under it a row of the normals' squares."""
    plane, block = place(tl.program_id(0), G)
    centre, squares, fits = _fit(x, vectors, row, plane, block, RADIAL, G)
    k = tl.arange(0, SIZE)
    gram, normal = tl.zeros((SIZE, SIZE), tl.float32), tl.zeros((SIZE,), tl.float32)
    for chunk in range(chunks(G)):
        at, mask = pixels(plane, block, chunk, G)
        parts = _tangents(x, vectors, row, centre, fits, at, mask)
        for i in tl.static_range(len(vectors)):
            for j in tl.static_range(i + 1):
                cell = (tl.maximum(k[:, None], k[None, :]) == i) & (
                    tl.minimum(k[:, None], k[None, :]) == j
                )
                gram += tl.where(cell, tl.sum(block_sum(parts[i] * parts[j], mask)), 0.0)
    for i in tl.static_range(len(vectors)):
        each = count_of(block) * fits[i][0] * fits[i][0] + squares * fits[i][1] * fits[i][1]
        normal += tl.where(k == i, tl.sum(tl.where(block[1], each, 0.0)), 0.0)
    totals += tl.program_id(0).to(tl.int64) * (SIZE * SIZE + SIZE)
    tl.store(totals + k[:, None] * SIZE + k[None, :], gram)
    tl.store(totals + SIZE * SIZE + k, normal)


@_kernel
def mix_kernel(
    totals: tl.tensor,
    row: tl.tensor,
    factors: tl.tensor,
    statistics: tl.tensor,
    tile_count: tl.tensor,
    MIN_NORM: tl.constexpr,
    K: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    plane, k = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    tiles = size_of(tile_count)
    gram, normal = tl.zeros((SIZE, SIZE), tl.float64), tl.zeros((SIZE,), tl.float64)
    AT_ONCE: tl.constexpr = 256 // (SIZE * SIZE)
    for first in range(0, tiles, AT_ONCE):
        tile = first + tl.arange(0, AT_ONCE)[:, None]
        line = totals + (plane * tiles + tile) * (SIZE * SIZE + SIZE) + k[None, :]
        cells = line[:, None, :] + k[None, :, None] * SIZE
        gram += tl.sum(tl.load(cells, (tile < tiles)[:, :, None], 0.0).to(tl.float64), 0)
        normal += tl.sum(tl.load(line + SIZE * SIZE, tile < tiles, 0.0).to(tl.float64), 0)

    tangent = tl.sum(tl.where(k[:, None] == k[None, :], gram, 0.0), 1)
    drift = tl.sum(tl.where(k == 0, tangent, 0.0))
    negligible = tangent <= (tangent + normal) * NEGLIGIBLE
    active = (k == 0) | ((k < K) & ~negligible)
    ratio = tl.load(row + FIRST_RATIO - 1 + k, (k > 0) & (k < K), 0.0)
    scale = tl.where(negligible, 0.0, ratio * tl.sqrt(drift / tl.where(negligible, 1.0, tangent)))
    scale = tl.where(k == 0, 1.0, scale)
    gram *= scale[:, None] * scale[None, :]
    weights = solve_min_norm(gram, active, K, SIZE) if MIN_NORM else active.to(tl.float64)

    removed = tl.where(k == 0, tl.load(row + KEEP_NORMAL), 0.0)
    tl.store(factors + plane * K + k, tl.load(row + STEP_SIZE) * weights * scale - removed, k < K)
    along_drift = tl.sum(tl.where(k[None, :] == 0, gram * weights[:, None], 0.0))
    statistics += plane * (3 + K)
    tl.store(statistics, tl.sqrt(drift))
    tl.store(statistics + 1, tl.sqrt(tl.sum(tl.where(k == 0, normal, 0.0))))
    tl.store(statistics + 2, along_drift / tl.where(drift > 0, drift, 1.0))
    tl.store(statistics + 3 + k, weights, k < K)


@triton.jit
def _noised(
    y: tl.tensor,
    noise: tl.tensor,
    variance: tl.tensor,
    where: tl.tuple,
    at: tl.tensor,
    mask: tl.tensor,
    IN_FOURS: tl.constexpr,
) -> tl.tensor:
    """y + sigma * z. The noise is a pointer to normals, or to Philox keys."""
    row, channels, plane, plane_start = where
    if noise is not None:
        if noise.dtype.element_ty == tl.int64:
            pixel = (at - plane_start).to(tl.int32)
            timestep = tl.load(row + TIMESTEP).to(tl.int32)
            z = normals(noise, plane, channels, timestep, STEP_STREAM, pixel, IN_FOURS)
        else:
            z = read(noise, at, mask)
        if variance is not None:
            z *= tl.exp(read(variance, at, mask) * tl.load(row + SIGMA_SLOPE))
        y += z * tl.load(row + SIGMA)
    return y


@triton.jit
def _moved(terms: tl.tuple, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The update before its noise, less the means that the restriction would discard."""
    x, vectors, row, factors, centre, fits = terms
    y = centred(read(x, at, mask), centre) * tl.load(row + KEEP_X)
    y += (_drift((x, vectors[0], row), at, mask) - fits[0][0]) * tl.load(row + KEEP_NORMAL)
    parts = _tangents(x, vectors, row, centre, fits, at, mask)
    for k in tl.static_range(len(vectors)):
        y += parts[k] * tl.load(factors + k)
    return y


@_kernel
def advance_kernel(
    x: tl.tensor,
    vectors: tl.tuple,
    row: tl.tensor,
    noise: tl.tensor,
    variance: tl.tensor,
    channels: tl.tensor,
    factors: tl.tensor,
    source_mean: tl.tensor,
    source_std: tl.tensor,
    out: tl.tensor,
    RADIAL: tl.constexpr,
    G: tl.tuple,
) -> None:
    # Backwards, so that it begins with the planes that measuring left in the L2 cache.
    plane, block = place(tl.num_programs(0) - 1 - tl.program_id(0), G)
    centre, _, fits = _fit(x, vectors, row, plane, block, RADIAL, G)
    terms = (x, vectors, row, factors + plane * len(vectors), centre, fits)
    where, count = (row, channels, plane, offset(plane, 0, 0, G)), count_of(block)
    mean, gain = tl.zeros_like(count), tl.zeros_like(count) + 1
    for chunk in range(chunks(G)):
        at, mask = pixels(plane, block, chunk, G)
        y = _noised(_moved(terms, at, mask), noise, variance, where, at, mask, G.SIDE > 0)
        mean += block_sum(y, mask)
    mean /= count
    slot, real = slots(plane, block, G)
    if RADIAL:
        squares = tl.zeros_like(count)
        for chunk in range(chunks(G)):
            at, mask = pixels(plane, block, chunk, G)
            y = _noised(_moved(terms, at, mask), noise, variance, where, at, mask, G.SIDE > 0)
            squares += block_sum((y - mean) * (y - mean), mask)
        std = read(source_std, slot, real)
        target = std * std * tl.load(row + VARIANCE_SCALE) + tl.load(row + VARIANCE_FLOOR)
        gain = tl.sqrt(target) / standard_deviation(squares, count)
    level = read(source_mean, slot, real) * tl.load(row + MEAN_SCALE)
    for chunk in range(chunks(G)):
        at, mask = pixels(plane, block, chunk, G)
        y = _noised(_moved(terms, at, mask), noise, variance, where, at, mask, G.SIDE > 0)
        tl.store(out + at, (y - mean) * gain + level, mask)


@_kernel
def plain_kernel(
    x: tl.tensor,
    output: tl.tensor,
    row: tl.tensor,
    noise: tl.tensor,
    variance: tl.tensor,
    channels: tl.tensor,
    out: tl.tensor,
    R: tl.tuple,
) -> None:
    plane, start, pixel, mask = run_of(R)
    at = start + pixel
    y = read(x, at, mask) * tl.load(row + KEEP_X)
    y += _drift((x, output, row), at, mask) * tl.load(row + KEEP_NORMAL)
    tl.store(
        out + at, _noised(y, noise, variance, (row, channels, plane, start), at, mask, True), mask
    )


def step(
    x: Tensor,
    output: Tensor,
    pulls: list[Tensor],
    mean: Tensor | None,
    std: Tensor | None,
    row: Tensor,
    noise: Tensor | None,
    keys: Tensor | None,
    variance: Tensor | None,
    form: int,
    min_norm: bool,
) -> tuple[Tensor, Tensor]:
    x, vectors, row = dense((x, (output, *pulls), row.float()))
    planes, out = x.shape[0] * x.shape[1], x.new_empty(x.shape)
    randomness = (noise if keys is None else keys, variance, x.shape[1])
    if mean is None or std is None:
        r, programs = runs(x)
        launch(plain_kernel, programs, x, vectors[0], row, *randomness, out, r)
        return out, x.new_zeros((*x.shape[:2], 4), dtype=torch.float32)

    g, programs = tiling(x, *mean.shape[2:])
    count, radial = len(vectors), form == constants.MOMENTS
    size = padded_size(count)
    totals, factors = row.new_empty((programs, size + 1, size)), row.new_empty((planes, count))
    statistics = row.new_empty((*x.shape[:2], 3 + count))
    # Uneven blocks need more registers, and unless told, ptxas would sooner spill than take them.
    options: dict = {"warps": g.warps(count), "maxnreg": None if g.SIDE.value else 168}
    launch(measure_kernel, programs, x, vectors, row, totals, radial, size, g, **options)
    tiles = run_time(programs // max(planes, 1))
    launch(mix_kernel, planes, totals, row, factors, statistics, *tiles, min_norm, count, size)
    rest = (*randomness, factors, mean.float(), std.float(), out, radial, g)
    launch(advance_kernel, programs, x, vectors, row, *rest, **options)
    return out, statistics
