"""The images of one translation, and what a method may do with them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sddm_fast import ops
from sddm_fast.models.denoiser import Denoise
from sddm_fast.models.hardware import Hardware
from sddm_fast.models.levels import Level
from sddm_fast.ops.coefficients import Coefficients
from sddm_fast.ops.constants import START_STREAM
from sddm_fast.ops.step import table_step
from sddm_fast.transfer import to_device


class Visit(NamedTuple):
    """One network call at timestep `t`, and the move to timestep `s` that follows it."""

    t: int
    s: int  # `t` again in a refinement; -1 after the last step
    here: Level
    next: Level
    guided: bool
    coefficients: Coefficients  # for the step kernel, given the clean estimate


class Estimate(NamedTuple):
    clean: Tensor
    variance: Tensor | None = None


@dataclass
class Batch:
    source: Tensor  # in the model's range, at the result's size, and padded
    originals: Sequence[Tensor]  # each source at its own size, (C, h, w)
    mask: Tensor | None  # (B, 1, H, W) like the source: 1 may change, 0 stays
    channels: int  # of x
    keys: Tensor
    draw: int
    hardware: Hardware  # the sampler's
    precision: str  # the networks'
    network: Denoise
    held: ExitStack  # closed when the translation ends
    statistics: list[tuple[Visit, Tensor]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.backend = self.hardware.backend
        # A clip would hide an infinite output. The flag stays on the device until the end.
        self.finite = torch.ones(len(self.source), dtype=torch.bool, device=self.source.device)

    def denoise(self, x: Tensor, level: Level) -> Estimate:
        """One network call. It is differentiable if x requires a gradient."""
        output = self.network(x, level, self.source)
        self.finite &= output.detach().sum((1, 2, 3)).isfinite()
        clean, variance = output[:, : self.channels], output[:, self.channels :]
        return Estimate(clean, variance if variance.shape[1] else None)

    def noise(self, timestep: int = 0, stream: int = START_STREAM) -> Tensor:
        shape = (self.channels, *self.source.shape[2:])
        return ops.philox_normal(self.keys, shape, timestep, stream, self.backend)

    def noised(self, level: Level, noise: Tensor) -> Tensor:
        return level.signal * self.source + level.noise * noise

    def step(
        self,
        x: Tensor,
        estimate: Estimate,
        coefficients: Coefficients,
        ratios: Sequence[float] = (),
        **guidance: Any,
    ) -> tuple[Tensor, Tensor]:
        """The fused kernel, with this batch's noise; `guidance` is as for `table_step`."""
        row = to_device(torch.tensor(coefficients.row(ratios), dtype=torch.float32), x.device)
        if coefficients.sigma and "noise" not in guidance:
            guidance["keys"] = self.keys
        clean, variance = estimate
        return table_step(x, clean, row, variance=variance, backend=self.backend, **guidance)
