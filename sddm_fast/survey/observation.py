"""All that is known of some sources of one size, gathered on the host before sampling."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sddm_fast.io.resample import resample
from sddm_fast.models.instrument import Instrument
from sddm_fast.survey.background import measure_background, quantile, sky_mesh
from sddm_fast.survey.operator import kernel_between, kernel_reach
from sddm_fast.survey.psf import Moffat
from sddm_fast.survey.stars import find_candidates, measure_seeing

# Too wide a kernel rings, and too narrow a one only sharpens less: most so with no stars to go by.
_NARROW, _NARROWER = 0.85, 0.6
_KNOWN_DOUBT, _GUESSED_DOUBT = 0.04, 0.09  # the seeing's uncertainty, as a share of it
_UNKNOWN = 3.0  # a model's own FWHM in pixels, where it stores none


class Observation(NamedTuple):
    """Each broadcasts to (N, C, h, w), but for the sky and the kernel."""

    light: Tensor  # less the sky
    sky: Tensor  # on a coarse mesh over the same footprint
    noise: Tensor  # as if it were white; infinite in a hole
    sky_noise: Tensor
    kernel: Tensor


@dataclass(frozen=True)
class Optics:
    """What the model and the user say of the blur."""

    ratio: float  # of the source's pixel size to the result's
    own: np.ndarray  # the model's FWHM in each band, in its own pixels
    usual: np.ndarray  # the source's, in its pixels
    stars: bool  # whether the source's stars can be compared with the model's
    draw: int  # from 1 on, the seeing is varied within its uncertainty
    fitted: Tensor | None = None  # the kernel of the training pairs

    @classmethod
    def of(cls, record: Instrument, places: list[int], ratio: float, draw: int) -> "Optics":
        """For the model's bands at these places."""
        stars = bool(record.seeing)
        own = np.array(record.seeing)[places] if stars else np.full(len(places), _UNKNOWN)
        # Surveys sample their seeing much alike, but coarse ones less finely.
        usual = (_NARROW if stars else _NARROWER) * own * min(1, 2 / ratio) ** 0.5
        if not record.kernel:
            return cls(ratio, own, usual, stars, draw)
        fitted = torch.tensor(record.kernel)[places]
        fitted = F.pad(fitted, [kernel_reach(ratio) - fitted.shape[-1] // 2] * 4)
        usual = np.array(record.source_seeing)[places] if record.source_seeing else usual
        return cls(ratio, own, usual, stars, draw, fitted)


def _deviates(draw: int, bands: int) -> np.ndarray:
    """How far each band's seeing is moved in a draw. Draws pair off, so that their mean stays."""
    pair = (draw + 1) // 2
    night = NormalDist().inv_cdf(0.5 + 0.5 * (pair * 0.618 % 1))  # spread evenly, however few
    own = np.random.default_rng(pair).normal(0, 0.5, bands)
    return (night + own) * (-1) ** draw


def _kernel(
    optics: Optics, significance: np.ndarray, source: Moffat | None, target: Moffat | None
) -> Tensor:
    """From what is given, else from the image's stars, else what is usual."""
    own, known = target or Moffat(optics.own), np.array(source is not None)
    if source is not None:
        # A noisy picture of a PSF loses its wings, which would widen the kernel.
        own = own._replace(beta=np.minimum(own.beta, source.beta))
    elif optics.stars or target:
        found = find_candidates(significance, float(optics.usual.mean()))
        seeing = measure_seeing(found, len(significance), optics.usual)
        known = np.isfinite(seeing[:, :1])
        source = Moffat(np.where(known, seeing, optics.usual)) if known.any() else None
    source = source or Moffat(optics.usual)
    kernel = modelled = kernel_between(source, own, optics.ratio)
    if optics.fitted is not None and target is None:
        kernel = kernel.where(torch.tensor(known)[..., None, None], optics.fitted)
    if not optics.draw:
        return kernel
    doubt = np.where(known, _KNOWN_DOUBT, _GUESSED_DOUBT)
    fwhm = source.fwhm * np.exp(doubt * _deviates(optics.draw, len(optics.own)))
    return kernel - modelled + kernel_between(source._replace(fwhm=fwhm), own, optics.ratio)


def observe(
    images: np.ndarray,
    sigma: np.ndarray,
    least_noise: np.ndarray,
    optics: Optics,
    source: Moffat | None,
    target: Moffat | None,
) -> Observation:
    """`images` are finite. `sigma` is infinite in their holes, and NaN where it is not known."""
    with_holes = np.where(np.isinf(sigma), np.nan, images)
    level, pixel_noise, sky_noise = measure_background(with_holes)
    mesh = sky_mesh(with_holes, level)
    level = resample(torch.from_numpy(mesh), images.shape[2:]).numpy()
    light = images - level
    if (sigma > 0).any(where=np.isfinite(sigma)):
        correlation = np.divide(
            sky_noise, pixel_noise, np.ones_like(sky_noise), where=pixel_noise > 0
        )
        sigma = sigma * correlation
        stated = quantile(np.where((sigma > 0) & np.isfinite(sigma), sigma, np.nan), 0.25)
        sky_noise = np.where(stated > 0, stated, sky_noise)
    sky_noise = np.maximum(sky_noise, least_noise)
    noise = np.where(sigma > 0, np.maximum(sigma, least_noise), sky_noise)
    kernel = _kernel(optics, (with_holes - level) / sky_noise, source, target)
    return Observation._make([*map(torch.from_numpy, (light, mesh, noise, sky_noise)), kernel])
