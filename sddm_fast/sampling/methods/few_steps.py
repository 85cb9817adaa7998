"""SDDM in a few long steps: from the noised source, with the manifold on the clean estimate."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sddm_fast.errors import InputError
from sddm_fast.models.levels import CLEAN
from sddm_fast.ops.coefficients import Coefficients
from sddm_fast.sampling.batch import Estimate, Visit
from sddm_fast.sampling.energies import Pull, make_pulls
from sddm_fast.sampling.examples import likeness
from sddm_fast.sampling.lowpass import LowPass
from sddm_fast.sampling.manifolds import BlockMoments
from sddm_fast.sampling.methods.guided import OnManifold
from sddm_fast.sampling.timesteps import stopping_short


class Tuning(NamedTuple):
    start: float  # the signal-to-noise ratio there, over that at SDEdit's start
    t0: float  # likewise
    more_steps: int
    spacing: float
    share: float  # of SDDM's step that an estimate takes


_USUAL, _WITH_EXAMPLES = Tuning(0.9, 1.9, 0, 2.0, 0.4), Tuning(0.36, 2.3, 2, 1.5, 0.45)
_MOST_STEPS, _LAST_UNSTEERED = 10, 2
_BLOCKS, _FINE_BLOCKS = 8, 16  # along the shorter side
# A pull's length over the drift's in the min-norm problem, at the usual λ₁. Longer is weaker.
_RATIO, _RATIO_TOWARD, _USUAL_LAMBDA = 2.0, 1.0, 25.0
_STEERING = 0.45  # a steering step's length, over the noise's
_LARGEST_SHARE = 3.0
# Far past the examples a picture is a caricature, so the pull eases off towards this likeness.
_ARRIVED, _EASING = 2.6, 1.5

# To the step kernel, x is the source, and the drift is the estimate less the source.
_FROM_SOURCE = Coefficients(
    clean_x=0.0,
    clean_output=1.0,
    clip_low=-math.inf,
    clip_high=math.inf,
    drift_clean=1.0,
    drift_x=-1.0,
    keep_x=1.0,
    keep_normal=1.0,
    step_size=1.0,
    sigma=0.0,
    sigma_slope=0.0,
    mean_scale=1.0,
    variance_scale=1.0,
    variance_floor=0.0,
    timestep=0.0,
)


class Objective(NamedTuple):
    pull: Pull
    ratio: float
    steers: bool  # it has more to do than keeping to the source


class FewStepSDDM(OnManifold):
    takes = ("strength", "manifold", "grid", "policy", "energies", "toward", "away")

    @property
    def has_examples(self) -> bool:
        return self.settings.toward is not None

    @property
    def tuning(self) -> Tuning:
        return _WITH_EXAMPLES if self.has_examples else _USUAL

    def check(self) -> None:
        super().check()
        config = self.model.config
        if self.settings.away is not None and not self.has_examples:
            raise InputError("away needs toward: examples of what to become")
        if self.has_examples and not (config.pictures and config.channels in (1, 3)):
            raise InputError("toward is for models of grey or RGB pictures")

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {
            "grid": self.blocks_of(max(self.side / _BLOCKS, 4)),
            "policy": 3 if self.settings.refinements else 1,
            "spacing": self.tuning.spacing,
        }

    def _where_snr_is(self, factor: float, t: int) -> int:
        """The timestep with so many times t's signal-to-noise ratio."""
        return self.timestep_at(factor * self.model.level(t).snr)

    def default_t0(self) -> int:
        """It stays below a start or timesteps that are given."""
        s, tuning = self.settings, self.tuning
        limits = [self.timestep_at(tuning.t0 * self.usual_snr()), self.model.first_timestep() - 1]
        if s.timesteps is not None:
            limits += map(int, s.timesteps[1:2])
        elif s.start is not None:
            start = self.timestep(s.start)
            limits += [self._where_snr_is(tuning.t0 / tuning.start, start), max(start - 1, 0)]
        return min(limits)

    def default_start(self) -> int:
        start = self._where_snr_is(self.tuning.start / self.tuning.t0, self.t0)
        return min(max(start, self.t0 + 2), self.model.timesteps - 1)

    def default_steps(self, start: int) -> int:
        steps = super().default_steps(start)
        steps = steps if self.needs_short_steps() else min(steps, _MOST_STEPS)
        return steps + self.tuning.more_steps

    def walk(self, start: int, steps: int) -> list[int]:
        timesteps = stopping_short(start, steps, self.settings.spacing or 1.0)
        if self.t0 < start:
            nearest = min(timesteps[1:], key=lambda t: abs(t - self.t0))
            timesteps[timesteps.index(nearest)] = self.t0
        return timesteps

    def outline(self) -> dict[str, Any]:
        return super().outline() | {"form": "few steps"}

    def step_clip(self) -> None:
        """The estimate is clipped before it is guided: a clip after would blunt the pulls."""
        return None

    def start(self) -> Tensor:
        s, batch, fine = self.settings, self.batch, self.blocks_of(self.side / _FINE_BLOCKS)
        self.manifold, self.whole = self.make_manifold(), BlockMoments(batch, (1, 1))
        self.smoothing = LowPass(batch.source, min(fine))
        pulls = make_pulls(s, batch, self.model, fine, on_clean=True)
        self.objectives = [
            Objective(pull, _RATIO * value / _USUAL_LAMBDA, energy != "feature")
            for energy, pull, value in zip(
                s.energies or (), pulls, s.lambdas(len(pulls)), strict=True
            )
        ]
        if self.has_examples:
            self.likeness = likeness(s, batch, self.model)
            shared = _USUAL_LAMBDA if isinstance(s.lambda1, Sequence) else s.lambda1
            ratio = _RATIO_TOWARD * shared / _USUAL_LAMBDA
            self.objectives.append(Objective(lambda *_: self.toward, ratio, True))
        self.urge: Tensor | float = 1.0
        steps = [visit for visit in self.visits if visit.s != visit.t]
        self.last_steered = steps[max(len(steps) - 1 - _LAST_UNSTEERED, 0)].t
        return batch.noised(self.visits[0].here, batch.noise())

    def steers(self, visit: Visit) -> bool:
        wanted = any(objective.steers for objective in self.objectives)
        return wanted and visit.t >= self.last_steered and visit.s >= 0

    def denoised(self, x: Tensor, visit: Visit) -> Estimate:
        """The examples' pull goes through the network, which keeps it to what photos can be."""
        pulled = self.has_examples and self.steers(visit)
        with torch.set_grad_enabled(pulled):
            x = x.detach().requires_grad_(pulled)
            clean, variance = super().denoised(x, visit)
            clean = self.clipped(clean)
            if pulled and not clean.requires_grad:
                raise InputError("toward needs a network that torch can differentiate")
            if pulled:
                likeness = self.likeness(clean)
                (self.toward,) = torch.autograd.grad(likeness.sum(), x)
                left = (_ARRIVED - likeness.detach()) / _EASING
                self.urge = left.clamp(0, 1).view(-1, 1, 1, 1)
        self.unguided = clean.detach()
        return Estimate(self.unguided, None if variance is None else variance.detach())

    def corrected(self, clean: Tensor, visit: Visit) -> Tensor:
        if visit.guided and self.steers(visit):
            clean = self.manifold.restrict(clean)
        elif visit.guided or visit.s < 0:
            # The network would take the blocks' edges for content, so the change is smoothed.
            clean = clean + self.tuning.share * self.smoothing(self.moved(clean, visit) - clean)
        return super().corrected(clean, visit)

    def moved(self, clean: Tensor, visit: Visit, steering: bool = False) -> Tensor:
        """SDDM's step from the source, which lies on the manifold, to the clean estimate."""
        s, source, level = self.settings, self.batch.source, visit.here
        # Against a steering pull, the feature energy would make the source Pareto stationary.
        acting = [objective for objective in self.objectives if objective.steers == steering]
        pulls = [
            one.pull(level.signal * clean, level.signal * source, level)
            if one in acting
            else torch.zeros_like(clean)
            for one in self.objectives
        ]
        min_norm = s.combination == "min-norm"
        # The min-norm weights sum to one. This gives the drift back what unopposed pulls take.
        restored = 1 + min_norm * sum(objective.ratio**-2 for objective in acting)
        # New content needs other block moments, so steering keeps only the whole picture's.
        clean, statistics = (self.whole if steering else self.manifold).step(
            source,
            Estimate(clean),
            _FROM_SOURCE._replace(step_size=s.step_size * restored),
            pulls,
            [one.ratio if min_norm else 1 / one.ratio for one in self.objectives],
            min_norm,
            (CLEAN, 0),
        )
        self.batch.statistics.append((visit, statistics))
        return clean

    def steered(self, clean: Tensor, visit: Visit) -> Tensor:
        """The kernel scales the pulls to the drift. This makes them follow the noise instead."""
        drift = (clean - self.batch.source).square().mean((1, 2, 3), keepdim=True).sqrt()
        share = (_STEERING * visit.here.snr**-0.5 / drift).clamp(max=_LARGEST_SHARE)
        return clean.lerp(self.moved(clean, visit, steering=True), self.urge * share)

    def advance(self, x: Tensor, visit: Visit) -> Tensor:
        estimate = self.estimate(x, visit)
        clean = self.clipped(estimate.clean)
        if self.steers(visit):
            clean = super().corrected(self.steered(clean, visit), visit)
        if visit.s == visit.t:  # a refinement: x takes the change, and keeps its noise
            return x + visit.here.signal * (clean - self.unguided)
        return self.plain_step(x, estimate._replace(clean=clean), visit)
