"""GroupNorm, a scale and shift, and SiLU as one channels-last op, forward and backward."""

from typing import Any

import torch
from torch import Tensor

from sddm_fast.errors import InputError
from sddm_fast.ops import backends, checks, reference, registry
from sddm_fast.ops.registry import like


def _fake_forward(x: Tensor, gain: Tensor, shift: Tensor, groups: int, _: float) -> tuple:
    mean = x.new_empty((x.shape[0], groups), dtype=torch.float32)
    return like(x), mean, like(mean)


# The kernels take (B, H, W, C), and a float32 gain and shift.
_forward = registry.define(
    "norm_forward",
    "Tensor x, Tensor gain, Tensor shift, int groups, float epsilon",
    "(Tensor, Tensor, Tensor)",
    _fake_forward,
)
_backward = registry.define(
    "norm_backward",
    "Tensor gradient, Tensor x, Tensor gain, Tensor shift, Tensor mean, Tensor inverse_std",
    "(Tensor, Tensor, Tensor)",
    lambda _, x, gain, *__: (like(x), like(gain), like(gain)),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.backend = inputs[0]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[1:4], *output[1:])


def _gradients(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return None, *_backward(ctx.backend, gradient, *ctx.saved_tensors), None, None


registry.differentiate(_forward, _gradients, _save)


def group_norm_silu(
    x: Tensor,
    groups: int,
    gain: Tensor,
    shift: Tensor,
    epsilon: float = 1e-5,
    backend: str = "auto",
) -> Tensor:
    """silu(gain * group_norm(x) + shift), with gain and shift of shape (B, C)."""
    checks.images("x", x)
    checks.shaped("gain", gain, x.shape[:2], x)
    checks.shaped("shift", shift, x.shape[:2], x)
    if not isinstance(groups, int) or groups < 1 or x.shape[1] % groups or not epsilon > 0:
        raise InputError(f"groups must divide the {x.shape[1]} channels, and epsilon be positive")
    backend = backends.choose(backend, x.device, x.dtype, "group_norm_silu")
    if backend == "reference":
        return reference.group_norm_silu(x, groups, gain, shift, epsilon)
    out = _forward(backend, x.permute(0, 2, 3, 1), gain.float(), shift.float(), groups, epsilon)
    return out[0].permute(0, 3, 1, 2)
