"""The sources of several draws of one image: how well each is known, and whether it is real."""

from collections.abc import Sequence

import numpy as np

from sddm_fast.errors import require
from sddm_fast.survey.background import measure_background

_THRESHOLD, _LEAST_AREA = 2.5, 8  # in the noise of the bands' sum, and in pixels
_MATCH = 3.0  # pixels
_APERTURE, _LEAST_APERTURE = 2.5, 6.0  # in a source's semi-major axes, and in pixels


def detect(image: np.ndarray) -> np.ndarray:
    """sep's table of the sources in a (C, H, W) image, by the sum of its bands over their noise."""
    sep = require("sep", "science")
    level, noise, _ = (x[0] for x in measure_background(image[None]))
    scaled = np.divide(image - level, noise, out=np.zeros(image.shape, np.float32), where=noise > 0)
    total = np.nan_to_num(scaled.sum(0) / np.float32(np.sqrt(len(image))))
    sep.set_extract_pixstack(max(total.size + 1, sep.get_extract_pixstack()))
    sep.set_sub_object_limit(2**14)
    return sep.extract(
        total, _THRESHOLD, minarea=_LEAST_AREA, deblend_cont=1e-3, deblend_nthresh=16
    )


def nearest(points: np.ndarray, others: np.ndarray, within: float = _MATCH) -> np.ndarray:
    """For each point x + iy, the index of the nearest of the others within reach, or -1."""
    order = np.argsort(others.real)
    starts, stops = np.searchsorted(
        others.real[order], [points.real - within, points.real + within]
    )
    found = np.full(len(points), -1)
    for index in np.flatnonzero(stops > starts):
        near = order[starts[index] : stops[index]]
        distances = np.abs(others[near] - points[index])
        found[index] = near[distances.argmin()] if distances.min() <= within else -1
    return found


def _sources(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of every source that any draw holds: its mean position and extent, and the draws that do."""
    places, extents, counts = np.zeros(0, complex), np.zeros(0), np.zeros(0)
    for draw in draws:
        found = detect(draw)
        points = found["x"] + 1j * found["y"]
        match = nearest(places, points) if len(places) else np.zeros(0, int)
        # A large source's centre moves further, as its outskirts come and go.
        for index in np.flatnonzero((match < 0) & (extents > 2 * _MATCH)):
            match[index] = nearest(places[index, None], points, extents[index] / 2)[0]
        _, first = np.unique(match, return_index=True)
        held = first[match[first] >= 0]
        counts[held] += 1
        places[held] += (points[match[held]] - places[held]) / counts[held]
        extents[held] += (found["a"][match[held]] - extents[held]) / counts[held]
        new = np.setdiff1d(np.arange(len(points)), match)
        places, extents = np.r_[places, points[new]], np.r_[extents, found["a"][new]]
        counts = np.r_[counts, np.ones(len(new))]
    return places, extents, counts


def measure(
    image: np.ndarray, sky: np.ndarray, places: np.ndarray, apertures: np.ndarray
) -> np.ndarray:
    """(C + 1, sources): each band's flux above the sky, and the middle one's half-light radius."""
    sep = require("sep", "science")
    bands = np.ascontiguousarray(image - sky, np.float32)
    holes, x, y = ~np.isfinite(bands), places.real, places.imag
    fluxes = [
        sep.sum_circle(band, x, y, apertures, mask=mask)[0]
        for band, mask in zip(bands, holes, strict=True)
    ]
    middle = len(bands) // 2
    radius = sep.flux_radius(bands[middle], x, y, apertures, 0.5, mask=holes[middle])[0]
    return np.array([*fluxes, np.where(fluxes[middle] > 0, radius, np.nan)])


def catalogue(
    draws: np.ndarray, bands: Sequence[str], pixel_scale: float | None = None
) -> dict[str, np.ndarray]:
    """Columns, for draws (D, C, H, W). Each source has one aperture, which all draws share.

    Positions are in pixels from 0. Sizes are in arcseconds, or in pixels without a scale.
    """
    places, extents, counts = _sources(draws)
    apertures = np.maximum(_APERTURE * extents, _LEAST_APERTURE)
    sky = measure_background(draws.mean(0, keepdims=True)).level[0]
    values = np.ma.masked_invalid([measure(draw, sky, places, apertures) for draw in draws])
    values[:, -1] *= pixel_scale or 1
    table = {"x": places.real, "y": places.imag, "share": counts / len(draws)}
    table["aperture"] = apertures * (pixel_scale or 1)
    names = [*(f"flux_{band}" for band in bands), "radius"]
    for name, mean, scatter in zip(names, values.mean(0), values.std(0, ddof=1), strict=True):
        table |= {
            name: np.ma.filled(mean, np.nan),
            f"{name}_scatter": np.ma.filled(scatter, np.nan),
        }
    order = np.argsort(-table[names[len(bands) // 2]])
    return {name: column[order] for name, column in table.items()}
