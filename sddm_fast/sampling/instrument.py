"""The instrument's manifold: every sharp image that the source could be a record of."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sddm_fast import ops
from sddm_fast.io.normalise import Stretch, asinh, sinh
from sddm_fast.io.resample import resample
from sddm_fast.models.denoiser import Denoiser
from sddm_fast.models.instrument import Instrument
from sddm_fast.models.levels import CLEAN, Level
from sddm_fast.models.unet import pad_to_multiple
from sddm_fast.ops.constants import SOURCE_STREAM
from sddm_fast.sampling import telescope
from sddm_fast.sampling.batch import Batch, Visit
from sddm_fast.sampling.manifolds import Manifold
from sddm_fast.sampling.settings import Settings
from sddm_fast.sampling.sources import result_sides, scale_of
from sddm_fast.survey.bands import band_places, stand_in_factors, stand_ins
from sddm_fast.survey.observation import Optics
from sddm_fast.survey.projection import Projection
from sddm_fast.transfer import to_device

_SPREAD = 0.25  # how far a clean estimate may be wrong at high noise, in the model's range
_SQUEEZE = 0.46  # the sky's noise in the model's range, over its noise in softenings
_LEAST_NOISE = 0.05  # in softenings, for a source that has none
_START_BLUR = 1.0  # source pixels


class Group(NamedTuple):
    """Neighbours in the batch that are of one size."""

    images: slice
    sides: tuple[int, int]  # of their results
    projection: Projection
    sky: Tensor  # a mesh of what was taken off, in softenings


def _per_band(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)


class OnRecord(Manifold):
    """It holds clean estimates, whose sky is where the model is used to it.

    Light is counted from that sky, in the softenings of the model's stretch.
    """

    def __init__(self, batch: Batch, model: Denoiser, settings: Settings) -> None:
        self.batch, self.model = batch, model
        c, device = model.config, batch.source.device
        assert isinstance(c.source, Stretch) and isinstance(c.target, Stretch)
        self.paired, record = c.condition_channels > 0, c.instrument or Instrument()
        # The observed bands, in the input's order, and which of them each of the model's follows.
        places = band_places(c, settings.bands)
        nearest = stand_ins(places, c.channels)
        self.whole = places == list(range(c.channels))
        self.optics = Optics.of(record, places, scale_of(model, settings), abs(batch.draw))

        softening, offset = _per_band(c.target.softening), _per_band(c.target.offset)
        units = (_per_band(telescope.gain_of(c)) * softening)[places]
        usual_sky = _per_band(record.sky or c.source.offset)
        zero = (_per_band(record.target_sky or c.target.offset) - offset) / softening
        grain = _per_band(record.target_noise or np.divide(c.target.softening, 2)) / softening
        to_source = units[nearest] * torch.from_numpy(stand_in_factors(c, places))
        self.observed, self.followed, self.zero, self.grain, self.to_source, self.usual_sky = (
            to_device(torch.as_tensor(x), device)
            for x in (places, nearest, zero[places], grain, to_source, usual_sky)
        )

        self.groups = []
        least_noise = _LEAST_NOISE * units.numpy()
        for images, seen in telescope.observations(
            c, settings, batch.originals, self.optics, least_noise
        ):
            sides = result_sides(model, settings, seen.light.shape[2:])
            light, noise, sky_noise = (x / units for x in (seen.light, seen.noise, seen.sky_noise))
            scaled = seen._replace(light=light, noise=noise, sky_noise=sky_noise)
            sky = to_device(((seen.sky - usual_sky[places]) / units)[:, nearest], device)
            self.groups.append(Group(images, sides, Projection(scaled, sides, device), sky))

    def source(self) -> Tensor:
        """The batch's source on the usual sky: a paired model's condition, or a place to start."""
        parts = []
        for _, _, projection, _ in self.groups:
            a, light = projection.operator, projection.light
            if not self.paired:
                light = a.convolve(light, a.gaussian(_START_BLUR))
            elif self.optics.fitted is not None:
                light = projection.as_if_through(self.optics.fitted)
            parts.append(a.finer(light))
        light = self._joined(parts).index_select(1, self.followed)
        return self.model.config.source.encode(light.mul_(self.to_source).add_(self.usual_sky))

    def restrict(self, x: Tensor, level: Level = CLEAN, t: int = 0, last: bool = True) -> Tensor:
        """x is the clean estimate made at `level`; at `CLEAN` only its fluxes move."""
        parts = []
        for images, (height, width), projection, _ in self.groups:
            part = x[images, :, :height, :width]
            z = before = part if self.whole else part.index_select(1, self.observed)
            if not self.paired and level.noise:
                spread = (level.snr + _SPREAD**-2) ** -0.5
                z = projection.sharpening(self._light(z), 2 * spread).div_(2).add_(z)
            if self.paired or last:
                jitter = self._jitter(images, projection) if last and self.batch.draw else None
                light = projection.with_fluxes(self._light(z), last, jitter)
                z = asinh(light.add_(self.zero)).div_(2)
            parts.append(z if self.whole else part + (z - before).index_select(1, self.followed))
        return self._joined(parts)

    def _light(self, z: Tensor) -> Tensor:
        return sinh(2 * z).sub_(self.zero)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        parts = [pad_to_multiple(part, self.model.multiple) for part in parts]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _jitter(self, images: slice, projection: Projection) -> Tensor:
        """Further draws are held to the source as another night might have had it.

        Otherwise their fluxes would agree far better than the source's noise warrants.
        """
        batch, shape = self.batch, projection.light.shape[1:]
        return ops.philox_normal(batch.keys[images], shape, 1, SOURCE_STREAM, batch.backend)

    def on_sky(self, x: Tensor, visits: Sequence[Visit]) -> Tensor:
        """With the source's sky level, and the sky noise that these few steps have averaged away.

        On blank sky the ideal network is a Wiener filter, so what is left can be worked out.
        """
        prior, variance = (_SQUEEZE * self.grain).square(), visits[0].here.noise ** 2
        for _, _, here, following, _, coefficients in visits:
            wiener = here.signal * prior / (here.abar * prior + here.noise**2)
            of_x = max(following.noise**2 - coefficients.sigma**2, 0) ** 0.5 / here.noise
            passed = of_x + (following.signal - of_x * here.signal) * wiener
            variance = passed.square() * variance + coefficients.sigma**2
        lost = (prior - variance).clamp(min=0).sqrt() / _SQUEEZE
        sky = self._joined([resample(group.sky, group.sides) for group in self.groups])
        light = self.batch.noise(0, SOURCE_STREAM).mul_(lost).add_(sky)
        return asinh(light.add_(sinh(2 * x))).div_(2)
