from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sddm_fast.ops.triton.launch import launch, run_time, size_of

RUN = tl.constexpr(1024)


class Runs(NamedTuple):
    """Where no statistics are needed, a plane is one row, and a program takes a run of it."""

    vectors: int  # in a plane, known at run time
    VECTOR: tl.constexpr  # pixels in one load


def runs(x: Tensor) -> tuple[Runs, int]:
    """Also the number of programs."""
    pixels, wide = x.shape[2] * x.shape[3], 16 // x.itemsize
    vector = 1 if pixels % wide else wide
    programs = x.shape[0] * x.shape[1] * triton.cdiv(pixels, RUN.value)
    return Runs(run_time(pixels // vector)[0], tl.constexpr(vector)), programs


@triton.jit
def run_of(R: tl.tuple) -> tl.tuple:
    """The program's plane, where that starts, its pixels in it, and their mask."""
    size = size_of(R.vectors) * R.VECTOR
    plane = (tl.program_id(0) // tl.cdiv(size, RUN)).to(tl.int64)
    pixel = tl.program_id(0) % tl.cdiv(size, RUN) * RUN + tl.arange(0, RUN)[None, :]
    return plane, plane * size, pixel, pixel < size


@triton.jit
def _box_muller(magnitude: tl.tensor, turns: tl.tensor) -> tl.tuple:
    radius = tl.sqrt(-2.0 * tl.log(((magnitude >> 9).to(tl.float32) + 0.5) / 8388608.0))
    angle = ((turns >> 9).to(tl.float32) + 0.5) * (6.283185307179586 / 8388608.0)
    return radius * tl.cos(angle), radius * tl.sin(angle)


@triton.jit
def normals(
    keys: tl.tensor,
    plane: tl.tensor,
    channels: tl.tensor,
    timestep: tl.tensor,
    stream: tl.tensor,
    pixel: tl.tensor,
    IN_FOURS: tl.constexpr,
) -> tl.tensor:
    """The normals of a 2-D tile of pixels. IN_FOURS: its rows are made of whole Philox calls."""
    quad = pixel >> 2
    if IN_FOURS:
        quad = tl.min(tl.reshape(quad, (pixel.shape[0], pixel.shape[1] // 4, 4)), 2)
    zero = tl.zeros_like(quad)
    channel = (plane % channels).to(tl.int32)
    words = tl.philox(
        tl.load(keys + plane // channels), quad, zero + channel, zero + timestep, zero + stream
    )
    z0, z1 = _box_muller(words[0], words[1])
    z2, z3 = _box_muller(words[2], words[3])
    if IN_FOURS:
        z = tl.reshape(tl.join(tl.join(z0, z2), tl.join(z1, z3)), pixel.shape)
    else:
        odd = pixel & 1 == 1
        z = tl.where(pixel & 2 == 2, tl.where(odd, z3, z2), tl.where(odd, z1, z0))
    return z


@triton.jit(do_not_specialize=["timestep", "stream"])
def noise_kernel(
    keys: tl.tensor,
    out: tl.tensor,
    channels: tl.tensor,
    timestep: tl.tensor,
    stream: tl.tensor,
    R: tl.tuple,
) -> None:
    plane, start, pixel, mask = run_of(R)
    z = normals(keys, plane, channels, timestep, stream, pixel, True)
    tl.store(out + start + pixel, z, mask)


def philox_normal(keys: Tensor, shape: Sequence[int], timestep: int, stream: int) -> Tensor:
    out = keys.new_empty((len(keys), *shape), dtype=torch.float32)
    r, programs = runs(out)
    launch(noise_kernel, programs, keys, out, shape[0], timestep, stream, r)
    return out
