"""The public ops. Each validates its arguments and hands them to a backend."""

from sddm_fast.ops.blocks import block_moments, project, restrict
from sddm_fast.ops.feature_pull import feature_moments, feature_pull
from sddm_fast.ops.group_norm import group_norm_silu
from sddm_fast.ops.min_norm import min_norm
from sddm_fast.ops.noise import Philox, philox_keys, philox_normal
from sddm_fast.ops.step import manifold_step

__all__ = [
    "Philox",
    "block_moments",
    "feature_moments",
    "feature_pull",
    "group_norm_silu",
    "manifold_step",
    "min_norm",
    "philox_keys",
    "philox_normal",
    "project",
    "restrict",
]
