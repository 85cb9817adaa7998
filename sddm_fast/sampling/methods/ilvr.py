"""ILVR (Choi et al. 2021): from noise, swapping in the source's low frequencies down to T0."""

from torch import Tensor

from sddm_fast.sampling.batch import Estimate, Visit
from sddm_fast.sampling.lowpass import bicubic
from sddm_fast.sampling.manifolds import LowFrequencies
from sddm_fast.sampling.methods.base import USUAL_STRENGTH, GuidedToT0


class ILVR(GuidedToT0):
    paper_t0, paper_snr = 0.2, 1.93

    def kept_pixels(self) -> int:
        """It starts from noise, so the filter sets the strength more than T0 does."""
        strength = self.settings.strength or USUAL_STRENGTH
        return max(round(super().kept_pixels() * USUAL_STRENGTH / strength), 1)

    def start(self) -> Tensor:
        self.lows = LowFrequencies(self.batch, self.settings.lowpass, bicubic)
        return super().start()

    def guided_step(self, x: Tensor, estimate: Estimate, visit: Visit) -> Tensor:
        return self.lows.restrict(self.plain_step(x, estimate, visit), visit.next, visit.s)
