"""A quick comparison of a backend with the reference, on the machine at hand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sddm_fast import ops
from sddm_fast.errors import first_line
from sddm_fast.ops import backends, conv

TOLERANCE = 1e-4  # of the reference's norm


def _cases(device: torch.device) -> dict[str, Callable[[str], Any]]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    x, v, pull = draw(3, 1, 2, 16, 24)
    mean, std = draw(1, 2, 2, 3), draw(1, 2, 2, 3).abs()
    filters, vectors, gain = draw(16, 2, 3, 3), draw(2, 3, 5), draw(1, 2)
    feature_moments = draw(2, 1, 16, 2, 3).abs()
    noise = ops.Philox(ops.philox_keys(0, [0]).to(device), 7)
    step: dict[str, Any] = {"abar_t": 0.4, "abar_s": 0.5, "ratios": [2.0], "noise": noise}
    return {
        "block_moments": lambda b: ops.block_moments(x, (3, 5), b),
        "project": lambda b: ops.project(x, v, (2, 3), b),
        "restrict": lambda b: ops.restrict(x, mean, std, b),
        "min_norm": lambda b: ops.min_norm(vectors @ vectors.mT, b),
        "philox_normal": lambda b: ops.philox_normal(noise.keys, x.shape[1:], 7, backend=b),
        "manifold_step": lambda b: ops.manifold_step(x, v, [pull], mean, std, **step, backend=b),
        "feature_pull": lambda b: ops.feature_pull(
            # In float64 the reference is safe from cuDNN's reduced precision.
            x.double() if b == "reference" else x,
            filters,
            None,
            feature_moments[0],
            feature_moments[1],
            backends.beside(b),
        ),
        "group_norm_silu": lambda b: ops.group_norm_silu(
            x, 1, gain, gain, backend=backends.beside(b)
        ),
    } | ({"conv": lambda b: _conv(b, x, filters)} if device.type == "cpu" else {})


def _conv(backend: str, x: Tensor, filters: Tensor) -> Tensor:
    if backend != "cpu":
        return torch.conv2d(x, filters, padding=1)
    return conv.fused_conv([x], filters, conv.PackedWeight(), torch.zeros(1), conv.Activation())


def mismatches(backend: str, device: torch.device) -> list[str]:
    """One line for each op that fails or differs from the reference."""

    def flat(result: Any) -> Tensor:
        return torch.cat([part.flatten().double() for part in result])

    lines = []
    for name, case in _cases(device).items():
        wanted = flat(case("reference"))
        try:
            error = float((flat(case(backend)) - wanted).norm() / wanted.norm())
        except Exception as failure:
            lines.append(f"{name} failed: {first_line(failure)}")
            continue
        if not error <= TOLERANCE:
            lines.append(f"{name} is off by {error:.1e}")
    return lines
