import torch
import triton
import triton.language as tl
from torch import Tensor

from sddm_fast.ops import constants
from sddm_fast.ops.triton.blocks import (
    block_sum,
    bounds,
    count_of,
    pixels,
    place,
    read,
    slots,
    tiling,
)
from sddm_fast.ops.triton.launch import launch

VARIANCE_FLOOR = tl.constexpr(constants.VARIANCE_FLOOR)


@triton.jit
def standard_deviation(squares: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.sqrt(squares / (count - 1) + VARIANCE_FLOOR)


@triton.jit
def centre_of(x: tl.tensor, plane: tl.tensor, block: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The mean as a pixel's value plus an offset: exact in a flat block, precise far from zero."""
    top, left, _, _ = bounds(block, G)
    pivot = read(
        x, plane * (G.height * G.width) + (top * G.width + left), block < G.rows * G.columns
    )
    total = tl.zeros_like(pivot)
    for chunk in range(G.chunks):
        at, mask = pixels(plane, block, chunk, G)
        total += block_sum(read(x, at, mask) - pivot, mask)
    return pivot, total / count_of(block, G)


@triton.jit
def centred(values: tl.tensor, centre: tl.tuple) -> tl.tensor:
    return (values - centre[0]) - centre[1]


@triton.jit
def squares_of(
    x: tl.tensor, centre: tl.tuple, plane: tl.tensor, block: tl.tensor, G: tl.constexpr
) -> tl.tensor:
    squares = tl.zeros_like(centre[0])
    for chunk in range(G.chunks):
        at, mask = pixels(plane, block, chunk, G)
        u = centred(read(x, at, mask), centre)
        squares += block_sum(u * u, mask)
    return squares


@triton.jit
def moments_kernel(x: tl.tensor, mean: tl.tensor, std: tl.tensor, G: tl.constexpr) -> None:
    plane, block = place(tl.program_id(0), G)
    centre = centre_of(x, plane, block, G)
    squares = squares_of(x, centre, plane, block, G)
    slot, real = slots(plane, block, G)
    tl.store(mean + slot, centre[0] + centre[1], real)
    tl.store(std + slot, standard_deviation(squares, count_of(block, G)), real)


def block_moments(x: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    g = tiling(x, rows, columns)
    mean = x.new_empty((*x.shape[:2], rows, columns), dtype=torch.float32)
    std = torch.empty_like(mean)
    launch(moments_kernel, g.programs(x), x, mean, std, g, warps=g.warps())
    return mean, std
