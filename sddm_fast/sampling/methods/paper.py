"""SDDM as published (Sun et al. 2023): the noisy sample itself is held to the manifold."""

import math
from typing import Any

from torch import Tensor

from sddm_fast.sampling.batch import Estimate, Visit
from sddm_fast.sampling.energies import make_pulls
from sddm_fast.sampling.methods.guided import OnManifold

_PAIRED_STEPS = 25


class PaperSDDM(OnManifold):
    """For the paper's preset, and for a paired model that is given a manifold."""

    takes = ("manifold", "grid", "policy", "energies")
    takes_pairs = True

    def defaults(self) -> dict[str, Any]:
        grid = 16 if self.paper else self.blocks_of(max(self.side / 16, 4))
        paired = {"policy": 1, "energies": [], "order": 1, "spacing": 2.0} if self.paired else {}
        return super().defaults() | {"grid": grid, "policy": 3} | paired

    def default_t0(self) -> int:
        return 0 if self.paired else super().default_t0()

    def default_steps(self, start: int) -> int:
        return _PAIRED_STEPS

    def plan(self, timesteps: list[int]) -> list[Visit]:
        visits = super().plan(timesteps)
        self.ratios = {step.t: self._ratios(step) for step in visits if step.s != step.t}
        return visits

    def _ratios(self, step: Visit) -> list[float]:
        """The energies' weights, as if the stride were T / 100."""
        strides = 100 * (step.t - step.s) / self.model.timesteps
        b = 1 - (step.here.abar / step.next.abar) ** (1 / strides)
        lambdas = self.settings.lambdas(len(self.settings.energies or ()))
        return [value * b / math.sqrt(max(1 - b, 1e-12)) for value in lambdas]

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
