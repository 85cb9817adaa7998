"""The sets of images that a sample is held to. Each is made from a batch's sources."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sddm_fast import ops
from sddm_fast.models.levels import CLEAN, Level
from sddm_fast.ops.coefficients import Coefficients
from sddm_fast.ops.constants import MEANS, MOMENTS, SOURCE_STREAM
from sddm_fast.sampling.batch import Batch, Estimate
from sddm_fast.sampling.lowpass import Axis, LowPass, cosine


class Manifold:
    def restrict(self, x: Tensor, level: Level = CLEAN, t: int = 0) -> Tensor:
        """A point near x on the manifold at that level; t names any noise that this takes."""
        raise NotImplementedError

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        """The part of v along the manifold through x."""
        raise NotImplementedError


class Guiding(Manifold):
    """A manifold on which the fused kernel takes SDDM's step."""

    def step(
        self,
        x: Tensor,
        estimate: Estimate,
        coefficients: Coefficients,
        pulls: Sequence[Tensor],
        ratios: Sequence[float],
        min_norm: bool,
        onto: tuple[Level, int],
    ) -> tuple[Tensor, Tensor]:
        """The next x, restricted `onto` a level and timestep, and the kernel's statistics."""
        raise NotImplementedError


class BlockMoments(Guiding):
    """Every image whose blocks have the noised source's means and spreads."""

    form = MOMENTS

    def __init__(self, batch: Batch, grid: tuple[int, int]) -> None:
        self.batch, self.grid = batch, grid
        self.mean, self.std = ops.block_moments(batch.source, grid, batch.backend)

    def spread(self, x: Tensor, level: Level) -> Tensor:
        return (level.abar * self.std**2 + 1 - level.abar).sqrt()

    def restrict(self, x: Tensor, level: Level = CLEAN, t: int = 0) -> Tensor:
        return ops.restrict(x, level.signal * self.mean, self.spread(x, level), self.batch.backend)

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return ops.project(x, v, self.grid, self.batch.backend)[0]

    def step(
        self,
        x: Tensor,
        estimate: Estimate,
        coefficients: Coefficients,
        pulls: Sequence[Tensor],
        ratios: Sequence[float],
        min_norm: bool,
        onto: tuple[Level, int],
    ) -> tuple[Tensor, Tensor]:
        moments = self.mean, self.std  # the coefficients carry them to the level
        guidance = {"pulls": pulls, "moments": moments, "form": self.form, "min_norm": min_norm}
        return self.batch.step(x, estimate, coefficients, ratios, **guidance)


class BlockMeans(BlockMoments):
    """Every image whose blocks have the noised source's means."""

    form = MEANS

    def spread(self, x: Tensor, level: Level) -> Tensor:
        return ops.block_moments(x, self.grid, self.batch.backend)[1]

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return super().tangent(torch.zeros_like(x), v)  # in a flat block only the mean is normal


class LowFrequencies(Guiding):
    """Every image with the low frequencies of the source, freshly noised."""

    def __init__(self, batch: Batch, coarse: int, axis: Axis = cosine) -> None:
        self.batch, self.lowpass = batch, LowPass(batch.source, coarse, axis)

    def restrict(self, x: Tensor, level: Level = CLEAN, t: int = 0) -> Tensor:
        return x + self.lowpass(self.batch.noised(level, self.batch.noise(t, SOURCE_STREAM)) - x)

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return v - self.lowpass(v)

    def step(
        self,
        x: Tensor,
        estimate: Estimate,
        coefficients: Coefficients,
        pulls: Sequence[Tensor],
        ratios: Sequence[float],
        min_norm: bool,
        onto: tuple[Level, int],
    ) -> tuple[Tensor, Tensor]:
        """To the kernel, this is the manifold of one block's mean.

        Each vector's normal part is swapped for a constant of the same norm. What that adds to the
        result is of low frequency, so the restriction removes it.
        """

        def flattened(v: Tensor) -> Tensor:
            tangent = self.tangent(x, v)
            return tangent + (v - tangent).square().mean((2, 3), keepdim=True).sqrt()

        batch, zero = self.batch, x.new_zeros((*x.shape[:2], 1, 1))
        drift = batch.step(x, estimate, coefficients._replace(keep_x=0, keep_normal=1, sigma=0))[0]
        y, statistics = batch.step(
            x,
            estimate._replace(clean=flattened(drift)),
            coefficients._replace(clip_low=-math.inf, clip_high=math.inf, drift_clean=1, drift_x=0),
            ratios,
            pulls=[flattened(pull) for pull in pulls],
            moments=(zero, zero),
            form=MEANS,
            min_norm=min_norm,
        )
        return self.restrict(y, *onto), statistics


class Masked(Manifold):
    """Every clean image that is the source outside the mask."""

    def __init__(self, source: Tensor, mask: Tensor, margin: int) -> None:
        self.source, self.mask, self.margin = source, mask, margin

    def _nearby(self, x: Tensor) -> Tensor:
        width, margin = 2 * self.margin + 1, self.margin
        x = F.avg_pool2d(x, (width, 1), 1, (margin, 0), count_include_pad=False)
        return F.avg_pool2d(x, (1, width), 1, (0, margin), count_include_pad=False)

    def restrict(self, x: Tensor, level: Level = CLEAN, t: int = 0) -> Tensor:
        """What is undone outside is undone less and less over the margin, so it leaves no seam."""
        change, outside = x - self.source, 1 - self.mask
        at_edge = self.margin / (2 * self.margin + 1)
        undone = self._nearby(change * outside) / self._nearby(outside).clamp(min=at_edge)
        return self.source + self.mask * (change - undone * (self.mask > 0.999))

    def tangent(self, x: Tensor, v: Tensor) -> Tensor:
        return v * self.mask
