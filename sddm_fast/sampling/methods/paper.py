"""SDDM as published (Sun et al. 2023): the noisy sample itself is held to the manifold."""

import math
from typing import Any

from torch import Tensor

from sddm_fast.errors import InputError
from sddm_fast.ops import checks
from sddm_fast.ops.constants import MAX_VECTORS
from sddm_fast.sampling.batch import Estimate, Visit
from sddm_fast.sampling.energies import make_pulls
from sddm_fast.sampling.manifolds import BlockMeans, BlockMoments, Guiding, LowFrequencies
from sddm_fast.sampling.methods.base import GuidedToT0

_START_SNR_SHARE = 0.1
_PAIRED_STEPS = 25


class PaperSDDM(GuidedToT0):
    takes = ("strength", "manifold", "grid", "policy", "energies")
    takes_pairs = True

    def check(self) -> None:
        super().check()
        s, config = self.settings, self.model.config
        if s.manifold not in (None, "moments", "means", "lowpass"):
            raise InputError(
                "sddm needs a manifold of moments, means or lowpass here; "
                "without one, use method sdedit or plain"
            )
        if config.channels != config.source_channels:
            raise InputError("a manifold needs a source with the target's bands")

    def defaults(self) -> dict[str, Any]:
        block = max(self.side / 16, 4)
        defaults = super().defaults() | {
            "manifold": "moments",
            "grid": 16 if self.paper else tuple(max(round(n / block), 1) for n in self.sides),
            "policy": 3,
            "refinements": 1 if self.settings.policy == 2 else 4,
            "energies": ["feature"],
        }
        return defaults | (
            {"policy": 1, "energies": [], "order": 1, "spacing": 2.0} if self.paired else {}
        )

    def default_t0(self) -> int:
        return 0 if self.paired else super().default_t0()

    def default_start(self) -> int:
        if self.paper or self.paired:
            return super().default_start()
        snr = min(self.usual_snr(), self.model.level(self.t0).snr)
        return self.timestep_at(_START_SNR_SHARE * snr)

    def default_steps(self, start: int) -> int:
        return _PAIRED_STEPS if self.paired else super().default_steps(start)

    def plan(self, timesteps: list[int]) -> list[Visit]:
        s, count = self.settings, len(self.settings.energies or ())
        if count >= MAX_VECTORS or len(s.lambdas(count)) != count:
            raise InputError(
                f"give at most {MAX_VECTORS - 1} energies, and one lambda1 or one for each"
            )
        assert s.grid is not None
        self.grid = checks.grid_of(s.grid, *self.sides)
        steps, visits = super().plan(timesteps), []
        self.ratios = {step.t: self._ratios(step, s.lambdas(count)) for step in steps}
        last_guided = [step for step in steps if step.guided][-1]
        for step in steps:
            if step.guided and (s.policy == 2 or (s.policy == 3 and step is last_guided)):
                coefficients = step.coefficients.refinement(step.here.abar)
                refinement = step._replace(s=step.t, next=step.here, coefficients=coefficients)
                visits += [refinement] * (s.refinements or 0)
            visits.append(step)
        return visits

    def _ratios(self, step: Visit, lambdas: list[float]) -> list[float]:
        """The energies' weights, as if the stride were T / 100."""
        strides = 100 * (step.t - step.s) / self.model.timesteps
        b = 1 - (step.here.abar / step.next.abar) ** (1 / strides)
        return [value * b / math.sqrt(max(1 - b, 1e-12)) for value in lambdas]

    def outline(self) -> dict[str, Any]:
        return super().outline() | {"grid": [int(count) for count in self.grid]}

    def make_manifold(self) -> Guiding:
        if self.settings.manifold == "lowpass":
            return LowFrequencies(self.batch, self.settings.lowpass)
        kind = BlockMoments if self.settings.manifold == "moments" else BlockMeans
        return kind(self.batch, self.grid)

    def start(self) -> Tensor:
        self.pulls = make_pulls(self.settings, self.batch, self.model, self.grid)
        self.manifold, first = self.make_manifold(), self.visits[0]
        return self.manifold.restrict(self.batch.noise(), first.here, first.t)

    def guided_step(self, x: Tensor, estimate: Estimate, visit: Visit) -> Tensor:
        faded = visit.here.signal * self.batch.source
        x, statistics = self.manifold.step(
            x,
            estimate,
            visit.coefficients,
            [pull(x, faded, visit.here) for pull in self.pulls],
            self.ratios[visit.t],
            self.settings.combination == "min-norm",
            (visit.next, visit.s),
        )
        self.batch.statistics.append((visit, statistics))
        return x
