"""Moves a sharp image until the source telescope would have recorded it as it did.

Images here are in linear flux, less their sky, in the model's softenings. Every step is local
and of a fixed length, so a field behaves as its stamps do, and the host waits for nothing.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from sddm_fast.survey.observation import Observation
from sddm_fast.survey.operator import Operator
from sddm_fast.transfer import to_device

_TOLERANCE = 0.06  # the share of a pixel's light that an error in the kernel may move
_ROUNDS, _SLOWEST = 3, 0.1  # of Chebyshev's iteration, and the least eigenvalue that it aims at
# Flux is held over Gaussians of these widths in source pixels, where the light is this many times
# their noise; what is left is spread over the last.
_HOLDS, _SIGNIFICANT, _DIFFUSE = (2.0, 3.0), 8.0, 6.0
_BRIGHT = 2.0  # smoothed light, in the sky's noise, from which the kernel's error outweighs that
_JITTER = 1.5  # a faint source follows about two thirds of a change in its record
_DAMPING = 0.01  # the power of a transfer function below which it is not undone


class Projection:
    def __init__(self, seen: Observation, sides: Sequence[int], device: torch.device) -> None:
        self.light, noise, self.sky_noise = (
            to_device(x, device) for x in (seen.light, seen.noise, seen.sky_noise)
        )
        self.operator = a = Operator(self.light, sides, seen.kernel)
        self.ratio = math.sqrt(math.prod(sides) / math.prod(a.sides))
        self.kernel = seen.kernel
        self.widened = {sigma: a.blur * a.gaussian(sigma) for sigma in _HOLDS}
        self.diffuse = a.gaussian(_DIFFUSE)
        slack = _TOLERANCE * a.convolve(self.light, a.gaussian(0.7)).abs()
        # In units of the sky's noise, squares stay within float32 whatever the survey's units.
        self.precision = (self.sky_noise / noise.hypot(slack)).square()
        self.noise = noise.minimum(3 * self.sky_noise + 2 * slack)
        self.trust = (self.noise / noise).square()

    @cached_property
    def bound(self) -> Tensor:
        """The transfer that gives the sums of |K| W |K|ᵀ's rows from W."""
        size = self.kernel.abs()
        return self.operator.transfer(size * size.sum((-2, -1), keepdim=True))

    def as_if_through(self, kernel: Tensor) -> Tensor:
        """The source at another kernel's seeing. Only what stands above the noise changes."""
        a = self.operator
        power = a.blur.abs().square()
        change = (a.transfer(kernel) * a.blur.conj_physical() - power) / (power + _DAMPING)
        significance = (a.convolve(self.light, a.gaussian(1.5)) / self.sky_noise).square()
        return self.light + a.convolve(self.light, change) * significance / (
            significance + _BRIGHT**2
        )

    def sharpening(self, x: Tensor, spread: float) -> Tensor:
        """The most likely change in asinh(x), which may be wrong by `spread` in each pixel.

        It solves (K W Kᵀ + N) λ = y - A x in the source's pixels, where W is x's variance.
        """
        a, precision, coarse = self.operator, self.precision, self.operator.coarser(x)
        residual = (self.light - a.convolve(coarse, a.blur)) / self.sky_noise
        spread /= self.ratio
        slope = (coarse.square() + 1).sqrt() * (spread / self.sky_noise)
        variance = slope.square()
        # Over its rows' sums the matrix has eigenvalues between 0 and 1.
        share = 1 / (1 + precision * a.convolve(variance, self.bound).abs())
        scaling = precision * share
        residual = residual * scaling
        middle, half = (1 + _SLOWEST) / 2, (1 - _SLOWEST) / 2
        momentum, step, adjoint = half / middle, residual / middle, a.blur.conj_physical()
        total = back = a.convolve(step, adjoint)
        for _ in range(_ROUNDS - 1):
            residual = residual - scaling * a.convolve(variance * back, a.blur) - share * step
            before, momentum = momentum, 1 / (2 * middle / half - momentum)
            step = momentum * before * step + 2 * momentum / half * residual
            back = a.convolve(step, adjoint)
            total = total + back
        change = total * slope * spread
        # Light grows in proportion to the change, and shrinks by a factor.
        grown = (change.abs() + 1).log().copysign(change)
        return a.finer(grown.where(change * coarse > 0, change.clamp(min=-2, max=2)))

    def with_fluxes(self, x: Tensor, last: bool, jitter: Tensor | None = None) -> Tensor:
        """x times a smooth gain that gives each source its recorded flux, whatever the seeing.

        The `last` time, diffuse light is put back too. `jitter` is unit noise for the source.
        """
        a, coarse = self.operator, self.operator.coarser(x)
        light = self.light if jitter is None else self.light + _JITTER * jitter * self.noise
        gain = torch.ones_like(coarse)
        missing = self.trust * (light - a.convolve(coarse, a.blur))
        for sigma in _HOLDS if last else _HOLDS[:1]:
            # Richardson and Lucy's step on a wider kernel: it adds exactly the missing flux.
            wide = self.widened[sigma]
            smooth = a.convolve(coarse * gain, wide) / self.sky_noise
            floor = _SIGNIFICANT**2 / (4 * math.pi * sigma**2)
            share = missing / self.sky_noise * smooth / (smooth.square() + floor)
            gain = gain * (1 + a.convolve(share, wide.conj_physical())).clamp(0.3, 3)
            if last:
                missing = self.trust * (light - a.convolve(coarse * gain, a.blur))
        x = a.finer(gain).mul_(x)
        if not last:
            return x
        # Near a bright source what is missing is the kernel's error, and would dig a moat.
        faint = 1 / (1 + (smooth / _BRIGHT).square())
        return x.add_(a.finer(a.convolve(faint * missing, self.diffuse)))
