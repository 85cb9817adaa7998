from collections.abc import Sequence

import torch
from torch import Tensor

from sddm_fast.ops.constants import FLATNESS
from sddm_fast.ops.reference.blocks import Blocks


def tangents(blocks: Blocks, x: Tensor, vectors: Sequence[Tensor]) -> list[Tensor]:
    """v - mean(v) - u <v, u> / <u, u> for each split v, with u = x - mean(x)."""
    mean = blocks.mean(x)
    u = x - mean
    squares = blocks.sum(u * u)
    flat = squares <= blocks.count * (FLATNESS * mean.abs().clamp(min=1)) ** 2
    inverse = torch.where(flat, 0, 1 / torch.where(flat, 1, squares))
    centred = [v - blocks.mean(v) for v in vectors]
    return [v - u * (blocks.sum(v * u) * inverse) for v in centred]


def project(x: Tensor, v: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    blocks = Blocks(x, rows, columns)
    tangent = blocks.join(tangents(blocks, blocks.split(x), [blocks.split(v)])[0])
    return tangent.to(x.dtype), (v - tangent).to(x.dtype)
