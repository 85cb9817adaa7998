"""Tries every subset of the vectors at once; csrc/core/min_norm.h explains why that is exact."""

import torch
from torch import Tensor


def min_norm(gram: Tensor, active: Tensor | None = None) -> Tensor:
    """Only the vectors marked in `active` (..., K) take part."""
    size, device = gram.shape[-1], gram.device
    g = gram.to(torch.float32 if device.type == "mps" else torch.float64).unsqueeze(-3)
    subsets = torch.arange(1, 2**size, device=device)[:, None]
    members = (subsets >> torch.arange(size, device=device)) & 1 == 1
    diagonal = g.diagonal(dim1=-2, dim2=-1)
    if active is not None:
        members = members & active.unsqueeze(-2)
        diagonal = torch.where(active.unsqueeze(-2), diagonal, torch.inf)

    # Gauss-Jordan on (G + shift) w = 1; a vector outside the subset gets the equation w = 0.
    identity = torch.eye(size, dtype=g.dtype, device=device)
    shift = diagonal.amin(-1)[..., None, None]
    a = torch.where(members[..., :, None] & members[..., None, :], g + shift, identity)
    w = members.to(g.dtype).expand(a.shape[:-1])
    for p in range(size):
        pivot = torch.where(a[..., p, p] > 0, a[..., p, p], 1).unsqueeze(-1)
        factors = a[..., :, p] / pivot
        is_pivot_row = identity[p] == 1
        row, value = a[..., p : p + 1, :], w[..., p : p + 1]
        a = torch.where(is_pivot_row[:, None], row / pivot[..., None], a - factors[..., None] * row)
        w = torch.where(is_pivot_row, value / pivot, w - factors * value)

    w = w.clamp(min=0)
    w = w / w.sum(-1, keepdim=True)
    norms = (w[..., :, None] * g * w[..., None, :]).sum((-2, -1))
    norm, best = torch.where(norms.isnan(), torch.inf, norms).min(-1, keepdim=True)
    weights = w.take_along_dim(best.unsqueeze(-1), dim=-2).squeeze(-2)
    return torch.where(norm < torch.inf, weights, torch.nan).to(gram.dtype)
