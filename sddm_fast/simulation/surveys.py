"""What each survey sees of a patch of sky."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sddm_fast.errors import require
from sddm_fast.simulation.sky import BANDS, FIELD, Component


@dataclass(frozen=True)
class Survey:
    pixels: int
    seeing: tuple[float, ...]  # FWHM per band, the pixel's own blur included
    seeing_scatter: float
    sky_noise: tuple[float, ...]  # nanomaggies a pixel
    noise_scatter: float
    electrons: tuple[float, ...]  # per nanomaggy: sets the sources' own photon noise
    resampled: float = 0.0  # the share of stamps whose noise is correlated
    saturation: tuple[float, ...] = (np.inf,) * len(BANDS)  # nanomaggies a pixel

    @property
    def pixel_scale(self) -> float:
        return FIELD / self.pixels


SDSS = Survey(
    pixels=64,
    seeing=(1.5, 1.42, 1.3, 1.25, 1.28),
    seeing_scatter=0.08,
    sky_noise=(0.043, 0.019, 0.030, 0.048, 0.169),
    noise_scatter=0.12,
    electrons=(170, 1100, 900, 700, 150),
)
HARD_SDSS = replace(
    SDSS,
    seeing_scatter=0.15,
    noise_scatter=0.3,
    resampled=0.5,
    saturation=(3000, 300, 300, 400, 2000),
)
# 2.5 magnitudes deeper: a tenth of the noise in the same area, which is four of these pixels.
CFHTLS = Survey(
    pixels=128,
    seeing=(0.85, 0.78, 0.72, 0.68, 0.70),
    seeing_scatter=0.02,
    sky_noise=tuple(noise / 20 for noise in SDSS.sky_noise),
    noise_scatter=0.03,
    electrons=tuple(100 * count for count in SDSS.electrons),
)


def _profile(galsim: Any, part: Component) -> Any:
    if part.kind == "bulge":
        profile = galsim.Spergel(-0.5, half_light_radius=part.radius)
    elif part.kind == "disc":
        profile = galsim.Exponential(half_light_radius=part.radius)
    else:
        profile = galsim.Gaussian(half_light_radius=part.radius)
    return profile.shear(q=part.axis_ratio, beta=part.angle * galsim.radians).shift(part.x, part.y)


def observe(sky: list[Component], survey: Survey, rng: np.random.Generator) -> np.ndarray:
    """(bands, pixels, pixels), in nanomaggies a pixel, with the sky subtracted."""
    galsim = require("galsim", "simulate")
    extended = [(_profile(galsim, part), part.fluxes) for part in sky if part.kind != "star"]
    frame = {"nx": survey.pixels, "ny": survey.pixels, "scale": survey.pixel_scale}
    night = rng.lognormal(0, survey.seeing_scatter)
    shared = rng.uniform(0, 0.2) if survey.resampled and rng.random() < survey.resampled else 0
    stamp = np.zeros((len(BANDS), survey.pixels, survey.pixels), np.float32)
    for band, image in enumerate(stamp):
        fwhm = survey.seeing[band] * night * rng.lognormal(0, survey.seeing_scatter / 2)
        g1, g2 = rng.normal(0, survey.seeing_scatter / 4, 2)
        psf = galsim.Moffat(beta=3.5, fwhm=fwhm).shear(g1=g1, g2=g2)
        # Stars are drawn on their own, in real space: an FFT would ring around the bright ones.
        scenes = [psf.shift(p.x, p.y) * p.fluxes[band] for p in sky if p.kind == "star"]
        if extended:
            light = galsim.Add([profile * fluxes[band] for profile, fluxes in extended])
            scenes.append(galsim.Convolve(light, psf))
        for scene in scenes:
            image += scene.drawImage(method="no_pixel", **frame).array
        noise = survey.sky_noise[band] * rng.lognormal(0, survey.noise_scatter)
        grain = rng.normal(0, np.sqrt(noise**2 + image.clip(0) / survey.electrons[band]))
        for axis in (0, 1) if shared else ():
            grain += shared * (np.roll(grain, 1, axis) + np.roll(grain, -1, axis) - 2 * grain)
        image += grain
        image.clip(max=survey.saturation[band], out=image)
    return stamp
