"""A stamp's central object, measured with sep and compared with a reference of the same sky."""

from collections.abc import Sequence

import numpy as np

from sddm_fast.errors import require
from sddm_fast.io.normalise import fill_holes
from sddm_fast.survey.background import blocks_of

_SIZE_APERTURES = 5 / 3  # the half-light radius is of the light within this many apertures
_SKY_SHARE = 0.25


def measure(stamp: np.ndarray, radius: float) -> dict[str, np.ndarray]:
    """Each band's flux and peak within `radius` pixels, and the middle band's size and shape."""
    sep = require("sep", "science")
    bands = np.ascontiguousarray(stamp, float)
    y, x = (np.array([(side - 1) / 2]) for side in stamp.shape[1:])
    middle = bands[len(bands) // 2]
    rows, columns = np.indices(middle.shape)
    offsets = (columns - x) + 1j * (rows - y)
    weighted = middle * np.exp(-2 * np.abs(offsets / radius) ** 2)
    about_centroid = offsets - (weighted * offsets).sum() / weighted.sum()
    return {
        "flux": np.array([sep.sum_circle(band, x, y, radius, subpix=0)[0][0] for band in bands]),
        "peak": bands[:, np.abs(offsets) <= radius].max(1),
        "radius": sep.flux_radius(middle, x, y, [_SIZE_APERTURES * radius], 0.5)[0][0],
        "ellipticity": (weighted * about_centroid**2).sum()
        / (weighted * np.abs(about_centroid) ** 2).sum(),
    }


def _patches(stamp: np.ndarray) -> np.ndarray:
    """(bands, patches, pixels)."""
    blocks = blocks_of(stamp[None])[0]
    return blocks.reshape(*blocks.shape[:2], -1)


def compare(
    stamp: np.ndarray, reference: np.ndarray, radius: float, bands: Sequence[str]
) -> dict[str, float]:
    """Both have the same shape; `radius` is the aperture's, in pixels."""
    errors = {"rmse": np.sqrt(np.nanmean(np.square(stamp.astype(float) - reference)))}
    stamp, reference = fill_holes(stamp)[0], fill_holes(reference)[0]
    # A faint band gives NaN, and is not counted.
    with np.errstate(divide="ignore", invalid="ignore"):
        ours, true = measure(stamp, radius), measure(reference, radius)
        # The sky is the reference's darkest patches, and its noise their pixels' scatter.
        darkness = _patches(reference).mean(2).sum(0)
        sky = darkness <= np.quantile(darkness, _SKY_SHARE)
        noise, true_noise = (np.median(_patches(x)[:, sky].std(2), 1) for x in (stamp, reference))
        flux, peak = (
            np.where(true[name] > 0, ours[name] / true[name], np.nan) for name in ("flux", "peak")
        )
        for name, values in (
            ("flux_bias", flux - 1),
            ("peak_bias", peak - 1),
            ("sky_noise_ratio", noise / true_noise),
        ):
            errors |= {f"{name}_{band}": value for band, value in zip(bands, values, strict=True)}
        for i in range(len(bands) - 1):
            colour = f"{bands[i]}-{bands[i + 1]}"
            shift = -2.5 * np.log10(flux[i] / flux[i + 1])
            errors[f"colour_shift_{colour}"], errors[f"colour_error_{colour}"] = shift, abs(shift)
            errors[f"peak_colour_error_{colour}"] = abs(2.5 * np.log10(peak[i] / peak[i + 1]))
        errors["radius_error"] = abs(ours["radius"] / true["radius"] - 1)
        errors["ellipticity_error"] = abs(ours["ellipticity"] - true["ellipticity"])
    return {name: float(value) for name, value in errors.items()}
