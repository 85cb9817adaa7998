import torch
import triton
import triton.language as tl
from torch import Tensor

from sddm_fast.ops import constants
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
from sddm_fast.ops.triton.launch import launch

VARIANCE_FLOOR = tl.constexpr(constants.VARIANCE_FLOOR)


@triton.jit
def standard_deviation(squares: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.sqrt(squares / (count - 1) + VARIANCE_FLOOR)


@triton.jit
def centre_of(x: tl.tensor, plane: tl.tensor, block: tl.tuple, G: tl.tuple) -> tl.tuple:
    """The mean as a pixel's value plus an offset: exact in a flat block, precise far from zero."""
    _, real, top, left, _, _ = block
    pivot = read(x, offset(plane, top, left, G), real)
    total = tl.zeros_like(pivot)
    for chunk in range(chunks(G)):
        at, mask = pixels(plane, block, chunk, G)
        total += block_sum(read(x, at, mask) - pivot, mask)
    return pivot, total / count_of(block)


@triton.jit
def centred(values: tl.tensor, centre: tl.tuple) -> tl.tensor:
    return (values - centre[0]) - centre[1]


@triton.jit
def squares_of(
    x: tl.tensor, centre: tl.tuple, plane: tl.tensor, block: tl.tuple, G: tl.tuple
) -> tl.tensor:
    squares = tl.zeros_like(centre[0])
    for chunk in range(chunks(G)):
        at, mask = pixels(plane, block, chunk, G)
        u = centred(read(x, at, mask), centre)
        squares += block_sum(u * u, mask)
    return squares


@triton.jit
def moments_kernel(x: tl.tensor, mean: tl.tensor, std: tl.tensor, G: tl.tuple) -> None:
    plane, block = place(tl.program_id(0), G)
    centre = centre_of(x, plane, block, G)
    squares = squares_of(x, centre, plane, block, G)
    slot, real = slots(plane, block, G)
    tl.store(mean + slot, centre[0] + centre[1], real)
    tl.store(std + slot, standard_deviation(squares, count_of(block)), real)


def block_moments(x: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    g, programs = tiling(x, rows, columns)
    mean = x.new_empty((*x.shape[:2], rows, columns), dtype=torch.float32)
    std = torch.empty_like(mean)
    launch(moments_kernel, programs, x, mean, std, g, warps=g.warps())
    return mean, std
