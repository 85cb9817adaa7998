"""Low-pass filters Φ. Both are separable, so each is one small matrix pair per axis."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from sddm_fast.transfer import to_device

Axis = Callable[[int, int], tuple[Tensor, Tensor]]


def bicubic(size: int, coarse: int) -> tuple[Tensor, Tensor]:
    """Antialiased shrinking and enlarging, as in ILVR and EGSDE."""

    def resizing(before: int, after: int) -> Tensor:
        basis = torch.eye(before)[None, None]
        return F.interpolate(basis, (before, after), mode="bicubic", antialias=True)[0, 0]

    return resizing(size, coarse), resizing(coarse, size)


def cosine(size: int, coarse: int) -> tuple[Tensor, Tensor]:
    """A truncated DCT: an orthogonal projector, as a manifold needs."""
    basis = torch.cos(math.pi / size * (torch.arange(size)[:, None] + 0.5) * torch.arange(coarse))
    basis = F.normalize(basis, dim=0)
    return basis, basis.T


class LowPass:
    """Keeps `coarse` pixels' worth of detail along the shorter side."""

    def __init__(self, like: Tensor, coarse: int, axis: Axis = bicubic) -> None:
        sides = like.shape[2:]
        self.vertical, self.horizontal = (
            [
                to_device(m, like.device)
                for m in axis(side, min(side, round(coarse * side / min(sides))))
            ]
            for side in sides
        )

    def __call__(self, x: Tensor) -> Tensor:
        small = self.vertical[0].T @ x @ self.horizontal[0]
        return self.vertical[1].T @ small @ self.horizontal[1]
