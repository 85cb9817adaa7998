"""Plain PyTorch: the definition of every op, on any device and in float64 too."""

from sddm_fast.ops.reference.feature_pull import feature_moments, feature_pull
from sddm_fast.ops.reference.group_norm import group_norm_silu
from sddm_fast.ops.reference.min_norm import min_norm
from sddm_fast.ops.reference.moments import block_moments
from sddm_fast.ops.reference.noise import philox_normal
from sddm_fast.ops.reference.project import project
from sddm_fast.ops.reference.restrict import restrict
from sddm_fast.ops.reference.step import step

__all__ = [
    "block_moments",
    "feature_moments",
    "feature_pull",
    "group_norm_silu",
    "min_norm",
    "philox_normal",
    "project",
    "restrict",
    "step",
]
