"""All that is known of some sources of one size, gathered on the host before sampling."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sddm_fast.survey.background import measure_background
from sddm_fast.survey.operator import kernel_between
from sddm_fast.survey.psf import Moffat
from sddm_fast.survey.stars import find_candidates, measure_seeing

_NARROW = 0.85  # too wide a kernel rings, and too narrow a one only sharpens less


class Observation(NamedTuple):
    """Each broadcasts to (N, C, h, w), but for the kernel."""

    light: Tensor  # less the sky
    sky: Tensor
    noise: Tensor  # as if it were white; infinite in a hole
    sky_noise: Tensor
    kernel: Tensor


@dataclass(frozen=True)
class Optics:
    """What the model and the user say of the blur."""

    ratio: float  # of the source's pixel size to the result's
    own: np.ndarray  # the model's FWHM in each band, in its own pixels
    fitted: np.ndarray | None  # the kernel of the training pairs
    stars: bool  # whether `own` was measured, so that the source's stars can be compared with it

    def usual_seeing(self) -> np.ndarray:
        """Surveys sample their seeing much alike, but coarse ones less finely."""
        return _NARROW * self.own * min(1, 2 / self.ratio) ** 0.5


def _kernel(
    optics: Optics, significance: np.ndarray, source: Moffat | None, target: Moffat | None
) -> Tensor:
    own = target or Moffat(optics.own)
    if source is not None:
        return kernel_between(source, own, optics.ratio)
    usual = optics.usual_seeing()
    if optics.fitted is not None and target is None:
        kernel = torch.tensor(optics.fitted, dtype=torch.float32)
    else:
        kernel = kernel_between(Moffat(usual), own, optics.ratio)
    if optics.fitted is not None:
        return kernel
    found = find_candidates(significance, float(usual.mean()))
    seeing = measure_seeing(found, len(significance), usual)
    if np.isnan(seeing).all():
        return kernel
    return kernel_between(Moffat(np.where(np.isnan(seeing), usual, seeing)), own, optics.ratio)


def observe(
    images: np.ndarray,
    sigma: np.ndarray,
    optics: Optics,
    source: Moffat | None,
    target: Moffat | None,
) -> Observation:
    """`images` are finite. `sigma` is infinite in their holes, and NaN where it is not known."""
    with_holes = np.where(np.isinf(sigma), np.nan, images)
    level, pixel_noise, sky_noise = measure_background(with_holes)
    light = images - level
    # A noiseless image still has float32's rounding.
    floor = 1e-6 * np.abs(light).max((2, 3), keepdims=True) + 1e-30
    correlation = np.divide(sky_noise, pixel_noise, out=np.ones_like(level), where=pixel_noise > 0)
    noise = np.maximum(np.where(sigma > 0, sigma * correlation, sky_noise), floor)
    sky_noise = np.maximum(sky_noise, floor)
    kernel = _kernel(optics, (with_holes - level) / sky_noise, source, target)
    return Observation(*map(torch.from_numpy, (light, level, noise, sky_noise)), kernel)
