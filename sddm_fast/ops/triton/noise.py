from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from sddm_fast.ops.triton.launch import launch

_RUN = 1024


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
    size: tl.tensor,
    timestep: tl.tensor,
    stream: tl.tensor,
    RUN: tl.constexpr,
) -> None:
    runs = tl.cdiv(size, RUN)
    plane = (tl.program_id(0) // runs).to(tl.int64)
    pixel = tl.program_id(0) % runs * RUN + tl.arange(0, RUN)[None, :]
    z = normals(keys, plane, channels, timestep, stream, pixel, True)
    tl.store(out + plane * size + pixel, z, pixel < size)


def philox_normal(keys: Tensor, shape: Sequence[int], timestep: int, stream: int) -> Tensor:
    out, size = keys.new_empty((len(keys), *shape), dtype=torch.float32), shape[1] * shape[2]
    programs = len(keys) * shape[0] * triton.cdiv(size, _RUN)
    launch(noise_kernel, programs, keys, out, shape[0], size, timestep, stream, _RUN)
    return out
