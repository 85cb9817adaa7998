import torch
import torch.nn.functional as F
from torch import Tensor

from sddm_fast.ops.constants import VARIANCE_FLOOR, statistics_dtype
from sddm_fast.ops.reference.blocks import Blocks
from sddm_fast.ops.reference.moments import block_moments, centre


def features(x: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    wide = statistics_dtype(x)
    padded = F.pad(x.to(wide), (1, 1, 1, 1), mode="reflect")
    return F.conv2d(padded, filters.to(wide), bias.to(wide)).relu()


def feature_moments(
    x: Tensor, filters: Tensor, bias: Tensor, rows: int, columns: int
) -> tuple[Tensor, Tensor]:
    return block_moments(features(x, filters, bias), rows, columns)


def feature_pull(x: Tensor, filters: Tensor, bias: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Per block, E = (n - 1) var (1 - std / own_std)² + n (own_mean - mean)²."""
    blocks = Blocks(x, *mean.shape[-2:])
    f = blocks.split(features(x, filters, bias))
    own_mean, u, own_std = centre(blocks, f)
    ratio = blocks.per_block(std) / own_std
    slope = -2 * (1 - ratio) * (1 - ratio * VARIANCE_FLOOR / own_std**2)
    level = -2 * (own_mean - blocks.per_block(mean))
    on_features = blocks.join(torch.where(f <= 0, 0, slope * u + level))
    return fold_reflection(F.conv_transpose2d(on_features, filters.to(f.dtype))).to(x.dtype)


def fold_reflection(padded: Tensor) -> Tensor:
    """The transpose of reflect-padding by one pixel. Overwrites its argument."""
    padded[..., 2, :] += padded[..., 0, :]
    padded[..., -3, :] += padded[..., -1, :]
    padded[..., 2] += padded[..., 0]
    padded[..., -3] += padded[..., -1]
    return padded[..., 1:-1, 1:-1].contiguous()
