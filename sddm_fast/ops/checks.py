"""Argument checks. The compiled kernels trust their addresses, so nothing may slip past these."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sddm_fast.errors import InputError

Grid = int | tuple[int, int]
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
MAX_PLANE = 2**30  # pixels; Philox counts them in 32 bits


def dense(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested:
        raise InputError(f"{name} must be a dense tensor")


def floating(name: str, x: Tensor) -> None:
    dense(name, x)
    if x.dtype not in FLOATS:
        raise InputError(f"{name} must be float16, bfloat16, float32 or float64, not {x.dtype}")


def images(name: str, x: Tensor) -> None:
    floating(name, x)
    if x.ndim != 4 or 0 in x.shape[1:] or x.shape[2] * x.shape[3] > MAX_PLANE:
        raise InputError(
            f"{name} must be (batch, channels, height, width) with 1 to 2^30 pixels a plane, "
            f"not {tuple(x.shape)}"
        )


def shaped(name: str, tensor: Tensor, shape: Sequence[int], x: Tensor) -> None:
    floating(name, tensor)
    if tensor.shape != tuple(shape) or tensor.device != x.device:
        raise InputError(
            f"{name} must be {tuple(shape)} on {x.device}, "
            f"not {tuple(tensor.shape)} on {tensor.device}"
        )


def alike(name: str, tensor: Tensor, x: Tensor) -> None:
    shaped(name, tensor, x.shape, x)
    if tensor.dtype != x.dtype:
        raise InputError(f"{name} must be {x.dtype} like x, not {tensor.dtype}")


def grid_of(grid: Grid, height: int, width: int) -> tuple[int, int]:
    pair = grid if isinstance(grid, tuple | list) else (grid, grid)
    if len(pair) != 2 or not all(hasattr(count, "__index__") for count in pair):
        raise InputError(f"grid must be a whole number or (rows, columns), not {grid!r}")
    rows, columns = pair
    if rows < 1 or columns < 1 or (height // rows) * (width // columns) < 2:
        raise InputError(
            f"a grid of {rows}x{columns} does not fit {height}x{width} pixels: "
            "every block needs at least 2"
        )
    return rows, columns


def moments(mean: Tensor, std: Tensor, channels: int, x: Tensor) -> None:
    floating("mean", mean)
    if mean.ndim != 4:
        raise InputError(f"moments must be (batch, channels, rows, columns), not {mean.shape}")
    grid = grid_of((mean.shape[2], mean.shape[3]), x.shape[2], x.shape[3])
    shaped("mean", mean, (x.shape[0], channels, *grid), x)
    shaped("std", std, mean.shape, x)
