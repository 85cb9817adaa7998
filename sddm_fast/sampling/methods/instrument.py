"""SDDM for survey data: a few steps, each clean estimate held to the instrument's manifold."""

import math
from typing import Any

from torch import Tensor

from sddm_fast.errors import InputError
from sddm_fast.models.denoiser import Denoiser
from sddm_fast.sampling import telescope
from sddm_fast.sampling.batch import Visit
from sddm_fast.sampling.instrument import OnRecord
from sddm_fast.sampling.methods.plain import Plain
from sddm_fast.sampling.settings import Settings
from sddm_fast.sampling.sources import scale_of
from sddm_fast.survey.bands import band_places

_OPTICS = ("seeing", "psf", "target_seeing", "target_psf")
_PAIRED_STEPS, _UNPAIRED_STEPS = 3, 6


def suits(s: Settings, model: Denoiser) -> bool:
    """Whether this is the form of SDDM that is meant."""
    c = model.config
    if s.manifold is not None or c.pictures:
        return s.manifold == "instrument"
    if (
        any(value is not None for value in (s.preset, s.grid, s.policy, s.refinements, s.toward))
        or s.energies
    ):
        return False
    linear = c.instrument is not None and bool(c.instrument.kernel)
    return not c.condition_channels or linear or any(getattr(s, n) is not None for n in _OPTICS)


class OnInstrument(Plain):
    takes = ("manifold", "strength", "sigma", *_OPTICS)
    reads_source = True

    def check(self) -> None:
        super().check()
        c, s = self.model.config, self.settings
        if c.pictures:
            raise InputError("the instrument's manifold is for survey data, not pictures")
        if (c.source_channels, c.source_bands) != (c.channels, c.bands):
            raise InputError("the instrument's manifold needs a source with the target's bands")
        bands, scale = len(band_places(c, s.bands)), telescope.source_pixel_scale(c, s)
        for side, ratio in (("", 1), ("target_", scale_of(self.model, s))):
            if (seeing := getattr(s, f"{side}seeing")) is not None:
                if getattr(s, f"{side}psf") is not None:
                    raise InputError(f"give {side}seeing or {side}psf, not both")
                telescope.seeing_in_pixels(f"{side}seeing", seeing, scale and scale / ratio, bands)

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"spacing": 1.5}

    def choose_timesteps(self) -> list[int]:
        """Even in the angle between signal and noise, which is a cosine schedule's time."""
        s, model = self.settings, self.model
        if s.timesteps is not None:
            return super().choose_timesteps()
        share = s.t0 if s.start is None and not self.paired else s.start
        if share is not None:
            level = model.level(self.timestep(share))
            first = math.atan2(level.noise, level.signal)
        else:
            # From pure noise, so few calls would lose an unpaired model's sources.
            share = (s.strength or 1.0) if self.paired else 0.6 * (2 * (s.strength or 0.5)) ** 0.5
            first = math.pi / 2 * share
        steps = s.steps or (_PAIRED_STEPS if self.paired else _UNPAIRED_STEPS)
        angles = (first * (left / steps) ** (s.spacing or 1) for left in range(1, steps + 1))
        return sorted({self.timestep_at(math.tan(max(a, 1e-4)) ** -2) for a in angles})[::-1]

    def outline(self) -> dict[str, Any]:
        return super().outline() | {"manifold": "instrument"}

    def start(self) -> Tensor:
        batch = self.batch
        self.manifold = OnRecord(batch, self.model, self.settings)
        batch.source = self.manifold.source()
        return batch.noised(self.visits[0].here, batch.noise())

    def corrected(self, clean: Tensor, visit: Visit) -> Tensor:
        clean = self.manifold.restrict(clean, visit.here, last=visit.s < 0)
        return super().corrected(clean, visit)

    def finish(self, x: Tensor) -> Tensor:
        return super().finish(self.manifold.on_sky(x, self.visits))
