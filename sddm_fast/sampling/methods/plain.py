"""DDIM from noise (Song et al. 2021). A paired model needs no more: it reads the source itself."""

from typing import Any

from torch import Tensor

from sddm_fast.sampling.methods.base import Method

_PAIRED_STEPS, _UNPAIRED_STEPS = 25, 50


class Plain(Method):
    takes: tuple[str, ...] = ()
    takes_pairs = True

    @property
    def reads_source(self) -> bool:  # type: ignore[override]
        return self.paired

    def defaults(self) -> dict[str, Any]:
        # A paired model's last steps set the sky's noise.
        return super().defaults() | {"order": 1, "spacing": 2.0 if self.paired else 1.0}

    def default_t0(self) -> int:
        return 0

    def default_steps(self, start: int) -> int:
        return _PAIRED_STEPS if self.paired else _UNPAIRED_STEPS

    def start(self) -> Tensor:
        batch, model = self.batch, self.model
        # Where the walk has to start late, the source is the best guess at the signal left there.
        late = self.paired and model.first_timestep() < model.timesteps - 1
        if model.centred_on_source or (late and batch.source.shape[1] == model.channels):
            return batch.noised(self.visits[0].here, batch.noise())
        return batch.noise()
