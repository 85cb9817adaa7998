from torch import Tensor

from sddm_fast.ops.constants import VARIANCE_FLOOR
from sddm_fast.ops.reference.blocks import Blocks


def centre(blocks: Blocks, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A split image's block means, what is left without them, and its standard deviations."""
    mean = blocks.mean(x)
    u = x - mean
    return mean, u, (blocks.sum(u * u) / (blocks.count - 1) + VARIANCE_FLOOR).sqrt()


def block_moments(x: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    blocks = Blocks(x, rows, columns)
    mean, _, std = centre(blocks, blocks.split(x))
    return mean.squeeze((-3, -1)), std.squeeze((-3, -1))
