import torch
import torch.nn.functional as F
from torch import Tensor

from sddm_fast.ops.constants import statistics_dtype


def group_norm_silu(x: Tensor, groups: int, gain: Tensor, shift: Tensor, epsilon: float) -> Tensor:
    wide = statistics_dtype(x)
    normal = torch.group_norm(x.to(wide), groups, eps=epsilon)
    return F.silu(normal * gain.to(wide)[..., None, None] + shift.to(wide)[..., None, None]).to(
        x.dtype
    )
