"""Each method says where to start and what a guided step is. The loop is in translate.py."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sddm_fast import ops
from sddm_fast.models.config import Diffusion
from sddm_fast.ops.constants import MEANS, MOMENTS, SOURCE_STREAM, START_STREAM
from sddm_fast.ops.reference.step import combine, drift_of, read_row
from sddm_fast.ops.step import table_step
from sddm_fast.sampling.denoiser import Prediction
from sddm_fast.sampling.energies import make_pulls
from sddm_fast.sampling.lowpass import LowPass, cosine
from sddm_fast.sampling.plan import Level, Plan, Visit

EGSDE_WEIGHTS = {"realism": 500.0, "faithfulness": 2.0}


@dataclass
class Plain:
    """DDIM from noise. A paired model needs no more."""

    plan: Plan
    model: Diffusion
    source: Tensor
    keys: Tensor
    backend: str

    def __post_init__(self) -> None:
        self.first = self.plan.visits[0].here
        self.pulls = make_pulls(self.plan, self.source, self.backend)
        self.statistics: list[tuple[Visit, Tensor]] = []
        self.prepare()

    def prepare(self) -> None:
        """Computes what depends on the source alone."""

    def noise(self, timestep: int = 0, stream: int = START_STREAM) -> Tensor:
        shape = (self.model.channels, *self.source.shape[2:])
        return ops.philox_normal(self.keys, shape, timestep, stream, self.backend)

    def faded(self, level: Level) -> Tensor:
        return math.sqrt(level.abar) * self.source

    def noised(self, level: Level, noise: Tensor) -> Tensor:
        return self.faded(level) + math.sqrt(1 - level.abar) * noise

    def with_source_lows(self, x: Tensor, level: Level, lowpass: LowPass) -> Tensor:
        """x with the low frequencies of the source, freshly noised to this level."""
        return x + lowpass(self.noised(level, self.noise(level.t, SOURCE_STREAM)) - x)

    def start(self) -> Tensor:
        return self.noised(self.first, self.noise()) if self.model.residual else self.noise()

    def step(
        self, x: Tensor, prediction: Prediction, row: Tensor, **guidance: Any
    ) -> tuple[Tensor, Tensor]:
        output, variance = prediction
        return table_step(
            x, output, row, keys=self.keys, variance=variance, backend=self.backend, **guidance
        )

    def guided_step(self, x: Tensor, prediction: Prediction, visit: Visit, row: Tensor) -> Tensor:
        raise NotImplementedError


class SDEdit(Plain):
    """Meng et al. 2022."""

    def prepare(self) -> None:
        self.start_noise = self.noise()

    def start(self) -> Tensor:
        return self.noised(self.first, self.start_noise)


class ILVR(Plain):
    """Choi et al. 2021."""

    def prepare(self) -> None:
        self.lowpass = LowPass(self.source, self.plan.settings.lowpass)

    def guided_step(self, x: Tensor, prediction: Prediction, visit: Visit, row: Tensor) -> Tensor:
        return self.with_source_lows(self.step(x, prediction, row)[0], visit.next, self.lowpass)


class EGSDE(SDEdit):
    """Zhao et al. 2022."""

    def guided_step(self, x: Tensor, prediction: Prediction, visit: Visit, row: Tensor) -> Tensor:
        alpha, noised = visit.here.abar / visit.next.abar, self.noised(visit.here, self.start_noise)
        out = self.step(x, prediction, row)[0]
        for name, pull in zip(self.plan.settings.energies or (), self.pulls, strict=True):
            weight = EGSDE_WEIGHTS[str(name)] * (1 - alpha) / math.sqrt(alpha)
            out += weight * pull(x, noised, visit.here)
        return out


class SDDM(Plain):
    """Sun et al. 2023, on block moments or on block means alone."""

    @property
    def min_norm(self) -> bool:
        return self.plan.settings.combination == "min-norm"

    def prepare(self) -> None:
        self.moments = ops.block_moments(self.source, self.plan.grid, self.backend)
        self.form = MOMENTS if self.plan.settings.manifold == "moments" else MEANS

    def start(self) -> Tensor:
        (mean, std), abar, noise = self.moments, self.first.abar, self.noise()
        if self.form == MOMENTS:
            std = (abar * std**2 + 1 - abar).sqrt()
        else:
            std = ops.block_moments(noise, self.plan.grid, self.backend)[1]
        return ops.restrict(noise, math.sqrt(abar) * mean, std, self.backend)

    def guided_step(self, x: Tensor, prediction: Prediction, visit: Visit, row: Tensor) -> Tensor:
        faded = self.faded(visit.here)
        pulls = [pull(x, faded, visit.here) for pull in self.pulls]
        x, statistics = self.move(x, prediction, visit, row, pulls)
        self.statistics.append((visit, statistics))
        return x

    def move(
        self, x: Tensor, prediction: Prediction, visit: Visit, row: Tensor, pulls: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        return self.step(
            x,
            prediction,
            row,
            pulls=pulls,
            moments=self.moments,
            form=self.form,
            min_norm=self.min_norm,
        )


class LowPassSDDM(SDDM):
    """The paper's ablation: the manifold is every image with the source's low frequencies."""

    def prepare(self) -> None:
        self.lowpass = LowPass(self.source, self.plan.settings.lowpass, cosine)

    def start(self) -> Tensor:
        return self.with_source_lows(self.noise(), self.first, self.lowpass)

    def move(
        self, x: Tensor, prediction: Prediction, visit: Visit, row: Tensor, pulls: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        c, ratios = read_row(row)
        vectors = [drift_of(x, prediction.output, c), *pulls]
        parts = [vector - self.lowpass(vector) for vector in vectors]
        v, statistics = combine(vectors, parts, ratios, self.min_norm)
        y = self.step(x, prediction, row)[0] - c.keep_normal * parts[0] + c.step_size * v
        return self.with_source_lows(y, visit.next, self.lowpass), statistics


def method_for(plan: Plan) -> type[Plain]:
    if plan.settings.manifold == "lowpass":
        return LowPassSDDM
    methods = {"plain": Plain, "sdedit": SDEdit, "ilvr": ILVR, "egsde": EGSDE, "sddm": SDDM}
    return methods[plan.settings.method]
