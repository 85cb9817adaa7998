"""What SDDM's two forms share: a manifold, energies, and the policy of refinements."""

from typing import Any

from sddm_fast.errors import InputError
from sddm_fast.ops import checks
from sddm_fast.ops.constants import MAX_VECTORS
from sddm_fast.sampling.batch import Visit
from sddm_fast.sampling.manifolds import BlockMeans, BlockMoments, Guiding, LowFrequencies
from sddm_fast.sampling.methods.base import GuidedToT0


class OnManifold(GuidedToT0):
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
        return super().defaults() | {
            "manifold": "moments",
            "refinements": 1 if self.settings.policy == 2 else 4,
            "energies": ["feature"],
        }

    def blocks_of(self, side: float) -> tuple[int, int]:
        """The grid of blocks that are about so many pixels a side."""
        rows, columns = (max(min(round(n / side), n // 2), 1) for n in self.sides)
        return rows, columns

    def plan(self, timesteps: list[int]) -> list[Visit]:
        s, count = self.settings, len(self.settings.energies or ())
        most = MAX_VECTORS - 1 - (s.toward is not None)
        if count > most or len(s.lambdas(count)) != count:
            raise InputError(f"give at most {most} energies, and one lambda1 or one for each")
        assert s.grid is not None
        self.grid = checks.grid_of(s.grid, *self.sides)
        steps, visits = super().plan(timesteps), []
        last_guided = [step for step in steps if step.guided][-1]
        for step in steps:
            if step.guided and (s.policy == 2 or (s.policy == 3 and step is last_guided)):
                coefficients = step.coefficients.refinement(step.here.abar)
                refinement = step._replace(s=step.t, next=step.here, coefficients=coefficients)
                visits += [refinement] * (s.refinements or 0)
            visits.append(step)
        return visits

    def outline(self) -> dict[str, Any]:
        return super().outline() | {"grid": [int(count) for count in self.grid]}

    def make_manifold(self) -> Guiding:
        if self.settings.manifold == "lowpass":
            return LowFrequencies(self.batch, self.settings.lowpass)
        kind = BlockMoments if self.settings.manifold == "moments" else BlockMeans
        return kind(self.batch, self.grid)
