"""EGSDE (Zhao et al. 2022): SDEdit, with two energies' pulls added to every step."""

import math
from typing import Any

from torch import Tensor

from sddm_fast.errors import InputError
from sddm_fast.sampling.batch import Estimate, Visit
from sddm_fast.sampling.energies import make_pulls
from sddm_fast.sampling.methods.sdedit import SDEdit

_WEIGHTS = {"realism": 500.0, "faithfulness": 2.0}


class EGSDE(SDEdit):
    takes = ("strength", "energies")

    def check(self) -> None:
        super().check()
        if not set(self.settings.energies or ()) <= set(_WEIGHTS):
            raise InputError("egsde has weights for realism and faithfulness alone")

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"energies": list(_WEIGHTS)}

    def guides(self, s: int) -> bool:
        return True

    def step_clip(self) -> None:
        return None

    def weight(self, energy: str, visit: Visit) -> float:
        """The paper's is for a short step. Over a long one, its pulls would overshoot."""
        alpha, rate = visit.here.abar / visit.next.abar, _WEIGHTS[energy]
        if self.paper:
            return rate * (1 - alpha) / math.sqrt(alpha)
        if energy == "realism":
            return -rate * math.log(alpha)
        # This pull is -2 times the error, which decays through the step and never changes sign.
        return (1 - alpha ** (2 * rate)) / 2

    def start(self) -> Tensor:
        self.pulls = make_pulls(self.settings, self.batch, self.model)
        return super().start()

    def guided_step(self, x: Tensor, estimate: Estimate, visit: Visit) -> Tensor:
        noised = self.batch.noised(visit.here, self.start_noise)
        out = self.plain_step(x, estimate, visit)
        for energy, pull in zip(self.settings.energies or (), self.pulls, strict=True):
            out += self.weight(str(energy), visit) * pull(x, noised, visit.here)
        return out
