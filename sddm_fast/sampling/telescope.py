"""The settings that describe a survey's images, per image and band and in pixels."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sddm_fast.errors import ImageError, InputError
from sddm_fast.io.normalise import Stretch
from sddm_fast.models.config import Domain
from sddm_fast.sampling.settings import Settings
from sddm_fast.survey.background import measure_background, quantile
from sddm_fast.survey.bands import band_places
from sddm_fast.survey.observation import Observation, Optics, observe
from sddm_fast.survey.psf import Moffat, fit_psf_image

_FAR = 20  # a noise map that is out by this factor is in other units
_WIDEST = 40  # pixels: a wider seeing is in other units


def _per_image(name: str, given: Any, count: int, bands: int) -> list[np.ndarray]:
    """`count` arrays (1 or bands, H, W), from a list or an array. One may serve every image."""
    if not isinstance(given, list | tuple):
        given = (
            torch.as_tensor(given).cpu().numpy() if torch.is_tensor(given) else np.asarray(given)
        )
        # Three axes are one image's bands if they can be, and otherwise a plane for each image.
        several = given.ndim == 4 or (given.ndim == 3 and len(given) not in (1, bands))
        given = list(given) if several else [given]
    try:
        arrays = [np.array(one, np.float32, ndmin=3) for one in given]
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array here, or a list of arrays") from error
    if len(arrays) not in (1, count) or any(x.ndim > 3 or len(x) not in (1, bands) for x in arrays):
        raise InputError(f"give one {name}, or one per image, each with one band or all {bands}")
    return arrays * (count // len(arrays))


def noise_maps(given: Any, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """One for each image, of its shape. NaN leaves the noise to be measured."""
    maps = _per_image("sigma", np.nan if given is None else given, len(shapes), shapes[0][0])
    for index, (one, shape) in enumerate(zip(maps, shapes, strict=True)):
        if one.shape[1:] not in (shape[1:], (1, 1)):
            raise ImageError(f"sigma is {one.shape[1:]}, but its image is {shape[1:]}", index)
    return [np.broadcast_to(one, shape) for one, shape in zip(maps, shapes, strict=True)]


def check_sigma(name: str, image: np.ndarray, sigma: np.ndarray) -> None:
    """Refuses a noise map in other units than its image, which has NaN in its holes."""
    given = (sigma > 0) & np.isfinite(sigma)
    if not given.any():
        return
    stated = quantile(np.where(given, sigma, np.nan)[None], 0.25).ravel()
    for said, seen in zip(stated, measure_background(image[None]).pixel_noise.ravel(), strict=True):
        if said and seen and not 1 / _FAR < said / seen < _FAR:
            raise InputError(
                f"{name}: its sigma is about {said:.2g}, but its pixels scatter by {seen:.2g}: "
                "give both in the same units, or pass --any-range"
            )


def source_pixel_scale(domain: Domain, settings: Settings) -> float | None:
    """In arcseconds."""
    if settings.pixel_scale or not domain.pixel_scale:
        return settings.pixel_scale or domain.source_pixel_scale
    return domain.pixel_scale * (settings.scale or domain.scale)


def seeing_in_pixels(name: str, seeing: Any, scale: float | None, bands: int) -> np.ndarray:
    flag, widths = "--" + name.replace("_", "-"), np.array(seeing, float, ndmin=1)
    if scale is None:
        raise InputError(f"{flag} is in arcseconds, and this model has none: give --pixel-scale")
    if widths.shape not in ((1,), (bands,)):
        raise InputError(f"{flag} takes one FWHM, or one for each of the {bands} bands")
    if not (widths < _WIDEST * scale).all():
        raise InputError(
            f"{flag} is over {_WIDEST} pixels of {scale:g} arcseconds: check its units"
        )
    return widths / scale


def _profiles(name: str, pictures: list[np.ndarray], first: int, bands: int) -> Moffat:
    """(images, bands), for the images from `first` on. Equal pictures are fitted once."""
    fitted: dict[bytes, np.ndarray] = {}
    for index, picture in enumerate(pictures, first):
        if picture.tobytes() not in fitted:
            try:
                profile = fit_psf_image("--" + name.replace("_", "-"), picture)
            except InputError as error:
                raise ImageError(str(error), index) from error
            fitted[picture.tobytes()] = np.broadcast_to(profile, (len(profile), bands))
    return Moffat(*np.stack([fitted[picture.tobytes()] for picture in pictures], 1))


def gain_of(domain: Domain) -> np.ndarray:
    """A source pixel's value over the mean of the result's in it, as the model takes it."""
    source, target = domain.source, domain.target
    assert isinstance(source, Stretch) and isinstance(target, Stretch)
    if not domain.condition_channels:
        return np.ones(domain.channels)
    if domain.instrument and domain.instrument.gain:
        return np.array(domain.instrument.gain) * domain.scale**2
    # The stretches were fitted to look alike, to some 10%: that much is no change of units.
    gain = np.divide(source.softening, target.softening)
    same = [u for u in (domain.scale**2, 1) if abs(np.log(np.median(gain) / u)) < 0.15]
    return np.full_like(gain, same[0]) if same else gain


def in_target_units(domain: Domain, source: Tensor) -> Tensor:
    """A paired model's source, already on the result's pixels."""
    assert isinstance(domain.source, Stretch) and isinstance(domain.target, Stretch)
    before, after, gain = (
        torch.tensor(x, dtype=source.dtype).view(-1, 1, 1)
        for x in (domain.source.offset, domain.target.offset, gain_of(domain))
    )
    return (source - before) / gain + after


def observations(
    domain: Domain, s: Settings, sources: Sequence[Tensor], optics: Optics, least_noise: np.ndarray
) -> Iterator[tuple[slice, Observation]]:
    """Of each run of sources of one size. They are on the host, in the model's range."""
    places, scale = band_places(domain, s.bands), source_pixel_scale(domain, s)
    sigmas = noise_maps(s.sigma, [(len(places), *x.shape[1:]) for x in sources])

    def profile(side: str, scale: float | None, images: slice) -> Moffat | None:
        seeing, psf = getattr(s, f"{side}seeing"), getattr(s, f"{side}psf")
        if seeing is not None:
            return Moffat(seeing_in_pixels(f"{side}seeing", seeing, scale, len(places)))
        if psf is None:
            return None
        pictures = _per_image(f"{side}psf", psf, len(sources), len(places))
        return _profiles(f"{side}psf", pictures[images], images.start, len(places))

    for _, run in groupby(range(len(sources)), lambda index: sources[index].shape):
        indices = list(run)
        images = slice(indices[0], indices[-1] + 1)
        values = domain.source.decode(torch.stack(list(sources[images])))[:, places].numpy()
        psfs = (
            profile("", scale, images),
            profile("target_", scale and scale / optics.ratio, images),
        )
        yield images, observe(values, np.stack(sigmas[images]), least_noise, optics, *psfs)
