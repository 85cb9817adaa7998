"""FITS images and cubes, in one file or one file per band."""

import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sddm_fast.errors import InputError, require
from sddm_fast.io.atomic import replacing
from sddm_fast.io.images import ReadOptions, Stack, Window, check_size, reading

SUFFIXES = tuple(
    suffix + packing for packing in (".fz", ".gz", "") for suffix in (".fits", ".fit", ".fts")
) + (".fz",)
_SURFACE_BRIGHTNESS = re.compile(r"beam|sr\b|arcsec|arcmin|deg|^k(\b|_)", re.IGNORECASE)
_STALE = ("BSCALE", "BZERO", "BLANK", "CHECKSUM", "DATASUM", "DATAMIN", "DATAMAX")


@contextmanager
def _astropy() -> Iterator[Any]:
    """astropy's FITS module, kept quiet about the header quirks that it mends by itself."""
    fits = require("astropy.io.fits", "science")
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", require("astropy.utils.exceptions", "science").AstropyWarning
        )
        yield fits


class Fits(Stack):
    def __init__(self, paths: tuple[Path, ...], options: ReadOptions) -> None:
        self.paths, self.pictures = paths, bool(options.pictures)
        self.extensions, shapes, headers = [], [], []
        for path in paths:
            with reading(path), _astropy() as fits, fits.open(path) as file:
                self.extensions.append(_image_extension(path, file, options.key))
                shapes.append(file[self.extensions[-1]].shape)
                headers.append(file[self.extensions[-1]].header)
        self.stored = shapes[0]
        if len(set(shapes)) > 1 or sum(side > 1 for side in self.stored[:-2]) > 1:
            raise InputError(f"{paths[0]}: {shapes} is not one image with its bands first")
        self.shape = (len(paths) * int(np.prod(self.stored[:-2])), *self.stored[-2:])
        self.per_pixel = not _SURFACE_BRIGHTNESS.search(str(headers[0].get("BUNIT", "")))
        check_size(paths[0], self.shape)
        if len(paths) > 1:
            _check_aligned(paths, headers, self.shape[1:])

    def _read(self, index: int, window: Window) -> np.ndarray:
        bands = []
        for path, extension in zip(self.paths, self.extensions, strict=True):
            with reading(path), _astropy() as fits, fits.open(path, uint=False) as file:
                values = file[extension].data[..., window[0], window[1]]
                bands.append(values.astype(np.float32).reshape(-1, *values.shape[-2:]))
        return np.concatenate(bands)

    def write(
        self, paths: list[Path], images: Iterable[np.ndarray], scale: int, gain: float
    ) -> None:
        (image,) = images
        if len(image) != self.shape[0] and len(paths) > 1:
            raise InputError(f"{self.paths[0]}: this model changes the bands, so give it a cube")
        bands = np.split(image, len(paths))
        for source, extension, path, values in zip(
            self.paths, self.extensions, paths, bands, strict=True
        ):
            if len(image) == self.shape[0]:
                values = values.reshape(*self.stored[:-2], *values.shape[1:])
            with _astropy() as fits, fits.open(source) as file, replacing(path) as temporary:
                header = _result_header(file[extension].header, scale, gain)
                if extension == 0:
                    units = [fits.PrimaryHDU(values, header)]
                else:
                    primary = fits.PrimaryHDU(header=_result_header(file[0].header, scale, gain))
                    # Without quantisation, gzip is the one tile compression that loses nothing.
                    lossless = {"compression_type": "GZIP_2", "quantize_level": 0.0}
                    packed = isinstance(file[extension], fits.CompImageHDU)
                    unit = (
                        fits.CompImageHDU(values, header, **lossless)
                        if packed
                        else fits.ImageHDU(values, header)
                    )
                    units = [primary, unit]
                fits.HDUList(units).writeto(temporary, output_verify="silentfix+ignore")


def _image_extension(path: Path, file: Any, key: str | None) -> int:
    for index, unit in enumerate(file):
        named = key is None or key.upper() in (str(index), unit.name.upper())
        if named and unit.is_image and len(unit.shape) >= 2:
            return index
    raise InputError(
        f"{path} holds no image" + (f" in the extension that --key names, {key}" if key else "")
    )


def _check_aligned(paths: tuple[Path, ...], headers: list[Any], sides: tuple[int, ...]) -> None:
    with _astropy():
        first, *others = (require("astropy.wcs", "science").WCS(h).celestial for h in headers)
        corners = np.array([[0, 0], [sides[1] - 1, sides[0] - 1], [0, sides[0] - 1]], float)
        for path, other in zip(paths[1:], others, strict=True):
            if first.has_celestial and other.has_celestial:
                moved = other.wcs_world2pix(first.wcs_pix2world(corners, 0), 0)
                if np.abs(moved - corners).max() > 0.5:
                    raise InputError(f"{path} is not on the pixel grid of {paths[0]}: reproject it")


def _result_header(original: Any, scale: int, gain: float) -> Any:
    header = original.copy()
    # A model that changes the units leaves BUNIT wrong, and we do not know the right one.
    for keyword in _STALE + (() if 0.8 < gain < 1.25 else ("BUNIT",)):
        header.remove(keyword, ignore_missing=True, remove_all=True)
    for keyword in set(header) if scale > 1 else ():
        value = header[keyword]
        if not isinstance(value, int | float):
            continue
        if re.fullmatch(r"CRPIX[12][A-Z]?|LTV[12]", keyword):
            header[keyword] = (value - 0.5) * scale + 0.5
        elif re.fullmatch(r"(CDELT[12]|CD\d_[12])[A-Z]?|PIXSCAL[E12]?", keyword):
            header[keyword] = value / scale
        elif re.fullmatch(r"IMAGE[WH]|LTM[12]_[12]|[AB]_DMAX", keyword):
            header[keyword] = value * scale
        elif term := re.fullmatch(r"[AB]P?_(\d+)_(\d+)", keyword):  # SIP, a polynomial in pixels
            header[keyword] = value * scale ** (1 - int(term[1]) - int(term[2]))
    if scale > 1 and "CTYPE1" in header and not any(re.match(r"CD\d_\d", k) for k in header):
        for keyword in ("CDELT1", "CDELT2"):  # absent means 1
            header.setdefault(keyword, 1 / scale)
    header.add_history("Pixel values were generated by a diffusion model (sddm_fast).")
    return header
