import triton
import triton.language as tl
from torch import Tensor

from sddm_fast.ops import constants
from sddm_fast.ops.triton.blocks import block_sum, chunks, count_of, pixels, place, read, tiling
from sddm_fast.ops.triton.launch import launch
from sddm_fast.ops.triton.moments import centre_of, centred, squares_of

FLATNESS = tl.constexpr(constants.FLATNESS)


@triton.jit
def fit_normal(
    x: tl.tensor,
    centre: tl.tuple,
    squares: tl.tensor,
    vector: tl.constexpr,
    inputs: tl.tuple,
    plane: tl.tensor,
    block: tl.tuple,
    RADIAL: tl.constexpr,
    G: tl.tuple,
) -> tl.tuple:
    """The normal part of vector(inputs, at, mask) is mean + slope * (x - mean(x))."""
    count = count_of(block)
    mean, slope = tl.zeros_like(count), tl.zeros_like(count)
    for chunk in range(chunks(G)):
        at, mask = pixels(plane, block, chunk, G)
        mean += block_sum(vector(inputs, at, mask), mask)
    mean /= count
    if RADIAL:
        for chunk in range(chunks(G)):
            at, mask = pixels(plane, block, chunk, G)
            slope += block_sum(
                (vector(inputs, at, mask) - mean) * centred(read(x, at, mask), centre), mask
            )
        noise = tl.maximum(tl.abs(centre[0] + centre[1]), 1.0) * FLATNESS
        flat = squares <= count * noise * noise
        slope = tl.where(flat, 0.0, slope / tl.where(flat, 1.0, squares))
    return mean, slope


@triton.jit
def tangent_of(v: tl.tensor, u: tl.tensor, normal: tl.tuple) -> tl.tensor:
    return (v - normal[0]) - u * normal[1]


@triton.jit
def project_kernel(
    x: tl.tensor, v: tl.tensor, tangent: tl.tensor, normal: tl.tensor, G: tl.tuple
) -> None:
    plane, block = place(tl.program_id(0), G)
    centre = centre_of(x, plane, block, G)
    fit = fit_normal(
        x, centre, squares_of(x, centre, plane, block, G), read, v, plane, block, True, G
    )
    for chunk in range(chunks(G)):
        at, mask = pixels(plane, block, chunk, G)
        whole = read(v, at, mask)
        along = tangent_of(whole, centred(read(x, at, mask), centre), fit)
        tl.store(tangent + at, along, mask)
        tl.store(normal + at, whole - along, mask)


def project(x: Tensor, v: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    g, programs = tiling(x, rows, columns)
    tangent, normal = x.new_empty(x.shape), x.new_empty(x.shape)
    launch(project_kernel, programs, x, v, tangent, normal, g, warps=g.warps())
    return tangent, normal
