"""Philox4x32-10 and Box-Muller. Words are 32-bit values in int64 tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Tensor | int], key: Tensor) -> list[Tensor]:
    c0, c1, c2, c3 = (torch.zeros_like(key) + word for word in counter)
    k0, k1 = key & _WORD, (key >> 32) & _WORD
    for _ in range(10):
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57  # these wrap, which keeps all 64 bits
        c0, c2 = ((p1 >> 32) ^ c1 ^ k0) & _WORD, ((p0 >> 32) ^ c3 ^ k1) & _WORD
        c1, c3 = p1 & _WORD, p0 & _WORD
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [c0, c1, c2, c3]


def philox_normal(
    keys: Tensor, shape: Sequence[int], timestep: Tensor | int, stream: int
) -> Tensor:
    channels, height, width = shape
    quad = torch.arange(-(-height * width // 4), device=keys.device)
    channel = torch.arange(channels, device=keys.device)[:, None]
    words = philox((quad, channel, timestep, stream), keys[:, None, None])
    uniform = [((word >> 9).float() + 0.5) * 2.0**-23 for word in words]
    normals = []
    for magnitude, turns in (uniform[:2], uniform[2:]):
        radius, angle = (-2 * magnitude.log()).sqrt(), 2 * math.pi * turns
        normals += [radius * angle.cos(), radius * angle.sin()]
    pixels = torch.stack(normals, dim=-1).flatten(-2)[..., : height * width]
    return pixels.unflatten(-1, (height, width))
