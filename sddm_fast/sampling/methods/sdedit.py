"""SDEdit (Meng et al. 2022): plain steps from the source, noised to T0."""

from torch import Tensor

from sddm_fast.sampling.methods.base import Method


class SDEdit(Method):
    def default_start(self) -> int:
        return self.t0

    def start(self) -> Tensor:
        self.start_noise = self.batch.noise()
        return self.batch.noised(self.visits[0].here, self.start_noise)
