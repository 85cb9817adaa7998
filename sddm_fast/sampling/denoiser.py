"""The network as the step kernel wants to see it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sddm_fast.models.config import Diffusion
from sddm_fast.ops.coefficients import clean_factors
from sddm_fast.sampling.network import Runner
from sddm_fast.sampling.plan import Level, Visit
from sddm_fast.sampling.settings import Settings


class Prediction(NamedTuple):
    output: Tensor
    variance: Tensor | None


def _log_snr(level: Level) -> float:
    return math.log(level.abar / (1 - level.abar))


class Denoiser:
    def __init__(
        self, runner: Runner, model: Diffusion, settings: Settings, source: Tensor
    ) -> None:
        self.runner, self.model, self.settings, self.source = runner, model, settings, source
        self.previous: tuple[Level, Tensor] | None = None
        # The clip would hide an infinite output. The flag stays on the device until the end.
        self.finite = torch.ones((), dtype=torch.bool, device=source.device)

    def __call__(self, x: Tensor, visit: Visit) -> Prediction:
        model, abar = self.model, visit.here.abar
        # A residual model's state is ours less the condition's share.
        inputs = x.add(self.source, alpha=-math.sqrt(abar)) if model.residual else x
        if model.condition_channels:
            inputs = torch.cat([inputs, self.source], dim=1)
        raw = self.runner(inputs, torch.full((len(x),), visit.here.t, device=x.device))
        self.finite &= raw.sum().isfinite()
        output = raw[:, : model.channels]
        if model.residual:
            of_x, of_output = clean_factors(model.prediction, abar)
            output = output.add(self.source, alpha=(1 - of_x * math.sqrt(abar)) / of_output)
        if self.settings.order == 2:
            output = self._extrapolated(x, output, visit)
        learned = self.settings.variance == "learned"
        return Prediction(output, raw[:, model.channels :] if learned else None)

    def _extrapolated(self, x: Tensor, output: Tensor, visit: Visit) -> Tensor:
        """The clean estimate carried to the step's middle: DPM-Solver++(2M), Lu et al. 2022."""
        of_x, of_output = clean_factors(self.model.prediction, visit.here.abar)
        clean = of_x * x + of_output * output
        if self.model.clip and self.settings.method != "egsde":
            clean = clean.clamp(*self.model.clip)
        if visit.next == visit.here:
            return clean
        previous, self.previous = self.previous, (visit.here, clean)
        if previous is None or visit.next.t < 0:
            return clean
        here = _log_snr(visit.here)
        # The last steps span far more log-SNR than those before; the cap keeps them stable.
        reach = min((_log_snr(visit.next) - here) / (here - _log_snr(previous[0])), 2.0) / 2
        return clean + reach * (clean - previous[1])
