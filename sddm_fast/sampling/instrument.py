"""The instrument's manifold: every sharp image that the source could be a record of."""

from collections.abc import Iterator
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
from sddm_fast.sampling.batch import Batch
from sddm_fast.sampling.manifolds import Manifold
from sddm_fast.sampling.settings import Settings
from sddm_fast.sampling.sources import result_sides, scale_of
from sddm_fast.survey.bands import band_places, stand_in_factors, stand_ins
from sddm_fast.survey.observation import Observation, Optics, observe
from sddm_fast.survey.projection import Projection
from sddm_fast.survey.psf import Moffat
from sddm_fast.transfer import to_device

_SPREAD = 0.25  # how far a clean estimate may be wrong at high noise, in the model's range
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
        for images, seen in self._observations():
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

    def _observations(self) -> Iterator[tuple[slice, Observation]]:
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
            yield images, observe(values, np.stack(sigmas[images]), self.optics, source, target)

    def source(self) -> Tensor:
        """The batch's source on the usual sky: a paired model's condition, or a place to start."""
        parts = []
        for _, _, projection in self.groups:
            a, light = projection.operator, projection.light
            if not self.paired:
                light = a.convolve(light, a.gaussian(_START_BLUR))
            elif self.optics.fitted is not None and a.kernel is not self.optics.fitted:
                light = projection.as_if_through(self.optics.fitted)
            parts.append(pad_to_multiple(a.finer(light), self.model.multiple))
        light = torch.cat(parts).index_select(1, self.followed)
        return self.model.config.source.encode(light * self.to_source + self.usual_sky)

    def restrict(self, x: Tensor, level: Level = CLEAN, t: int = 0, last: bool = True) -> Tensor:
        """x is the clean estimate made at `level`; at `CLEAN` only its fluxes move."""
        x = x.clone()
        for images, (height, width), projection in self.groups:
            part = x[images, :, :height, :width]
            z = before = part if self.whole else part.index_select(1, self.observed)
            if not self.paired and level.noise:
                spread, light = (level.snr + _SPREAD**-2) ** -0.5, sinh(2 * z)
                slope = light.square().add_(1).sqrt_().mul_(2 * spread)
                step = projection.sharpening(light - self.zero, slope).mul_(2 * spread)
                # Light grows in proportion to the step, and shrinks by a factor.
                z = (
                    z
                    + torch.where(
                        step * z > 0, step.abs().log1p_().copysign_(step), step.clamp(-2, 2)
                    )
                    / 2
                )
            if self.paired or last:
                jitter = self._jitter(images, projection) if last and self.batch.draw else None
                light = projection.with_fluxes(sinh(2 * z) - self.zero, last, jitter)
                z = asinh(light + self.zero) / 2
            part.copy_(z if self.whole else part + (z - before).index_select(1, self.followed))
        return x

    def _jitter(self, images: slice, projection: Projection) -> Tensor:
        """Further draws are held to the source as another night might have had it.

        Otherwise their fluxes would agree far better than the source's noise warrants.
        """
        batch, shape = self.batch, projection.light.shape[1:]
        return ops.philox_normal(batch.keys[images], shape, 1, SOURCE_STREAM, batch.backend)

    def on_sky(self, x: Tensor, level: Level) -> Tensor:
        """With the source's sky level, and the noise that an estimate at `level` averages away."""
        lost = self.grain / (1 + level.snr * (self.grain * 0.45).square()).sqrt()
        return asinh(sinh(2 * x) + self.extra_sky + lost * self.batch.noise(0, SOURCE_STREAM)) / 2
