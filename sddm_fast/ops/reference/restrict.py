from torch import Tensor

from sddm_fast.ops.reference.blocks import Blocks
from sddm_fast.ops.reference.moments import centre


def restrict(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    blocks = Blocks(x, *mean.shape[-2:])
    _, u, own_std = centre(blocks, blocks.split(x))
    return blocks.join(u * (blocks.per_block(std) / own_std) + blocks.per_block(mean)).to(x.dtype)
