import torch
from torch import Tensor

from sddm_fast.errors import InputError
from sddm_fast.ops import backends, checks, reference, registry
from sddm_fast.ops.constants import MAX_VECTORS

_min_norm = registry.define(
    "min_norm", "Tensor gram", "Tensor", lambda gram: gram.new_empty(gram.shape[:-1])
)


def min_norm(gram: Tensor, backend: str = "auto") -> Tensor:
    """The weights w >= 0 with sum 1 that minimise wᵀGw, exactly: (..., K, K) → (..., K)."""
    checks.floating("gram", gram)
    if gram.ndim < 2 or gram.shape[-1] != gram.shape[-2] or not 1 <= gram.shape[-1] <= MAX_VECTORS:
        raise InputError(f"gram must be (..., K, K) with K from 1 to 8, not {tuple(gram.shape)}")
    # Every backend solves in float64, so every backend takes it.
    backend = backends.choose(backend, gram.device, torch.float32)
    if backend == "reference":
        return reference.min_norm(gram.detach())
    return _min_norm(backend, gram.detach())
