"""The instrument's manifold: every sharp image that the source could be a record of."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sddm_fast import ops
from sddm_fast.io.normalise import Stretch, asinh, sinh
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
from sddm_fast.survey.observation import Observation, Optics, observe
from sddm_fast.survey.projection import Projection
from sddm_fast.survey.psf import Moffat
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


class OnRecord(Manifold):
    """It holds clean estimates, with the sky where the model is used to it."""

    def __init__(self, batch: Batch, model: Denoiser, settings: Settings) -> None:
        self.batch, self.model, self.settings = batch, model, settings
        c, device = model.config, batch.source.device
        assert isinstance(c.source, Stretch) and isinstance(c.target, Stretch)
        self.paired, record = c.condition_channels > 0, c.instrument or Instrument()
        # The observed bands, in the input's order, and which of them each of the model's follows.
        self.places = band_places(c, settings.bands)
        nearest = stand_ins(self.places, c.channels)
        self.observed, self.followed = (
            to_device(torch.tensor(indices), device) for indices in (self.places, nearest)
        )
        self.optics = Optics.of(record, self.places, scale_of(model, settings))
        self.whole = self.places == list(range(c.channels))

        def per_band(values: Any) -> Tensor:
            return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)

        # From here on light is in softenings, so that x = sinh(2 z) - zero.
        softening = per_band(c.target.softening)
        zero = (
            per_band(record.target_sky or c.target.offset) - per_band(c.target.offset)
        ) / softening
        grain = per_band(record.target_noise) / softening if record.target_noise else zero * 0 + 0.5
        units = per_band(telescope.gain_of(c)) * softening
        usual_sky = per_band(record.sky or c.source.offset)
        self.zero, self.grain = to_device(zero[self.places], device), to_device(grain, device)

        self.groups, extra_skies = [], []
        for images, seen in self._observations(_LEAST_NOISE * units[self.places].numpy()):
            sides = result_sides(model, settings, seen.light.shape[2:])
            light, noise, sky_noise = (
                x / units[self.places] for x in (seen.light, seen.noise, seen.sky_noise)
            )
            scaled = seen._replace(light=light, noise=noise, sky_noise=sky_noise)
            self.groups.append(Group(images, sides, Projection(scaled, sides, device)))
            extra_skies.append(seen.sky - usual_sky[self.places])
        extra = torch.cat(extra_skies)[:, nearest]
        self.extra_sky = to_device(extra / units, device)
        factors = torch.from_numpy(stand_in_factors(c, self.places))
        self.to_source = to_device(units[self.places][nearest] * factors, device)
        self.usual_sky = to_device(usual_sky, device)

    def _observations(self, least_noise: np.ndarray) -> Iterator[tuple[slice, Observation]]:
        c, s, originals = self.model.config, self.settings, self.batch.originals
        bands, ratio = len(self.places), self.optics.ratio
        sigmas = telescope.noise_maps(s.sigma, [(bands, *x.shape[1:]) for x in originals])
        scale = telescope.source_pixel_scale(c, s)

        def profile(side: str, scale: float | None, images: slice) -> Moffat | None:
            seeing, psf = getattr(s, f"{side}seeing"), getattr(s, f"{side}psf")
            if seeing is not None:
                return Moffat(telescope.seeing_in_pixels(f"{side}seeing", seeing, scale, bands))
            if psf is None:
                return None
            pictures = telescope.per_image(f"{side}psf", psf, len(originals), bands)
            return telescope.profiles(f"{side}psf", pictures[images], images.start, bands)

        for _, run in groupby(range(len(originals)), lambda index: originals[index].shape):
            first, *_ = indices = list(run)
            images = slice(first, indices[-1] + 1)
            values = c.source.decode(torch.stack(list(originals[images])))[:, self.places].numpy()
            source = profile("", scale, images)
            target = profile("target_", scale and scale / ratio, images)
            yield (
                images,
                observe(values, np.stack(sigmas[images]), least_noise, self.optics, source, target),
            )

    def source(self) -> Tensor:
        """The batch's source on the usual sky: a paired model's condition, or a place to start."""
        parts = []
        for _, _, projection in self.groups:
            a, light = projection.operator, projection.light
            if not self.paired:
                light = a.convolve(light, a.gaussian(_START_BLUR))
            elif self.optics.fitted is not None and a.kernel is not self.optics.fitted:
                light = projection.as_if_through(self.optics.fitted)
            parts.append(a.finer(light))
        light = self._joined(parts).index_select(1, self.followed)
        return self.model.config.source.encode(light.mul_(self.to_source).add_(self.usual_sky))

    def restrict(self, x: Tensor, level: Level = CLEAN, t: int = 0, last: bool = True) -> Tensor:
        """x is the clean estimate made at `level`; at `CLEAN` only its fluxes move."""
        parts = []
        for images, (height, width), projection in self.groups:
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
        light = self.batch.noise(0, SOURCE_STREAM).mul_(lost).add_(self.extra_sky)
        return asinh(light.add_(sinh(2 * x))).div_(2)
