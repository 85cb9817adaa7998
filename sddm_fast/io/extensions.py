"""What the images in a FITS file are: science, its noise, its masks, or something else."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sddm_fast.errors import InputError
from sddm_fast.io.images import ReadOptions, check_size, listed

# A role, and the words for it in an extension's name. The first that fits holds.
_ROLES = {
    "table": "WCSDVARR|IMARR",  # a WCS's own
    "other": "POISSON|RNOISE|FLAT|CON|CTX|AREA|SAMP|TIME|PSF|BKG|BACKGROUND|SKY|EXPTIME|EXPMAP"
    "|SEG|SEGMAP|MODEL|RESIDUAL|WAVELENGTH|COV|COVERAGE",
    "mask": "DQ|MASK|MSK|BPM|FLAGS?|QUAL|QUALITY|BADPIX",
    "weight": "WHT|WGT|WEIGHTS?",
    "inverse": "IVAR|INVVAR|IVM|INVERSEVARIANCE",
    "variance": "VAR|VARIANCE|VARIANCEUNCERTAINTY|STAT",
    "sigma": "ERR|ERRORS?|ERRS|SIGMA|RMS|STD|STDDEV|NOISE|UNC|UNCERT|UNCERTAINTY",
    "science": "SCI|SCIENCE|IMAGE|DATA|FLUX",
}
_NOISE = ("sigma", "variance", "inverse", "weight")
_LSST_BAD = ("MP_BAD", "MP_SAT", "MP_NO_DATA")  # its other planes, such as DETECTED, are good data
_CALIBRATED = 3  # weights that miss the measured noise by more than this are relative


@dataclass
class Science:
    """One science extension, and its companions by role."""

    index: int
    shape: tuple[int, ...]
    companions: list[tuple[str, int]] = field(default_factory=list)

    def read(self, file: Any, window: Any) -> np.ndarray:
        values = _values(file, self.index, window).astype(np.float32)
        for role, index in self.companions:
            if role in ("mask", "inverse", "weight"):
                other = _values(file, index, window)
                bad = _flagged(file, index, other) if role == "mask" else ~(other > 0)
                np.copyto(values, np.nan, where=bad)
        return values

    @property
    def noise(self) -> tuple[str, int] | None:
        stated = (c for role in _NOISE for c in self.companions if c[0] == role)
        return next(stated, None)

    def sigma(self, file: Any, window: Any) -> np.ndarray:
        """NaN where the file gives none."""
        assert self.noise
        role, index = self.noise
        values = _values(file, index, window).astype(np.float64)
        usable = np.where((values > 0) & np.isfinite(values), values, np.nan)
        sigma = usable ** {"sigma": 1, "variance": 0.5}.get(role, -0.5)
        science = _values(file, self.index, window)
        if role == "weight":  # often an exposure time, and not an inverse variance
            steps = np.abs(np.diff(science) / sigma[..., 1:])
            measured = np.median(steps[steps > 0]) / 0.9539 if (steps > 0).any() else 1.0
            sigma *= 1.0 if 1 / _CALIBRATED < measured < _CALIBRATED else measured
        return np.broadcast_to(sigma, science.shape).astype(np.float32)


def _values(file: Any, index: int, window: Any) -> np.ndarray:
    unit = file[index]
    # A section unpacks only the tiles that the window meets.
    data = unit.section if type(unit).__name__ == "CompImageHDU" else unit.data
    values = data[(*[slice(None)] * (len(unit.shape) - 2), *window)]
    return values.reshape(-1, *values.shape[-2:])


def _flagged(file: Any, index: int, flags: np.ndarray) -> np.ndarray:
    header = file[index].header
    bits = sum(1 << header[plane] for plane in _LSST_BAD if plane in header)
    if file[0].header.get("TELESCOP") == "JWST":
        bits = 1  # DO_NOT_USE; the others inform
    return flags.astype(np.int64) & bits != 0 if bits else flags != 0


def _role(unit: Any) -> str:
    name = f"{unit.header.get('UTYPE', '')} {unit.name}".upper()
    words = re.findall("[A-Z]+", name)
    fitting = (role for role, known in _ROLES.items() if any(re.fullmatch(known, w) for w in words))
    return next(fitting, "")


def _label(file: Any, index: int) -> str:
    return f"{index} {file[index].name}".strip() + f" {getattr(file[index], 'shape', 'table')}"


def _place(unit: Any) -> list[Any]:
    return [unit.header.get(key) for key in ("CRVAL1", "CRVAL2", "CRPIX1", "CRPIX2")]


def _by_band(file: Any, images: list[int], bands: tuple[str, ...]) -> list[int]:
    """The extension of each band, if they all have one."""
    named = {
        str(file[index].header.get(key, "")).strip().lower(): index
        for key in ("BAND", "FILTER", "EXTNAME")
        for index in images
    }
    chosen = [named[band.lower()] for band in bands if band.lower() in named]
    return chosen if len(set(chosen)) == len(bands) > 1 else []


def sort_extensions(
    path: Path, file: Any, options: ReadOptions
) -> tuple[list[list[Science]], tuple[str, ...]]:
    """Each image's extensions, one for every band or cube, and a note of those left over."""
    roles, looked_up = {}, set[str | None]()
    for index, unit in enumerate(file):
        if unit.is_image and len(unit.shape) >= 2 and min(unit.shape) > 0:
            roles[index] = _role(unit) if index else ""
            if not options.key and roles[index] in ("", "science"):
                check_size(path, unit.shape, options.limit)  # before unpacking what lies behind it
        elif index:
            roles[index] = "table" if unit.name in looked_up else "no image"
        looked_up |= {unit.header.get(f"PS{axis}_0") for axis in (1, 2, 3)}
    key = options.key
    plain = [index for index, role in roles.items() if role in ("", "science")]
    banded = [] if key else _by_band(file, plain, options.bands)
    images = [index for index, role in roles.items() if role not in ("table", "no image")]
    if "science" in roles.values():
        plain = [index for index in plain if index == 0 or roles[index]]
    if key:
        chosen = [i for i in images if key.upper() in (str(i), file[i].name.upper())]
    elif 0 in plain and _place(file[0])[0] is not None:
        # Beside a primary image, one with no place of its own on the sky is about that image.
        beside = (_place(file[0]), [None] * 4)
        chosen = [i for i in plain if i == 0 or roles[i] or _place(file[i]) not in beside]
    else:
        chosen = plain or images[:1]
    chosen = banded or chosen
    if not chosen:
        named = f" in the extension that --key names, {key}" if key else ""
        raise InputError(f"{path} holds no image{named}")
    if len({file[index].shape for index in chosen}) > 1:
        labels = listed(_label(file, index) for index in chosen)
        raise InputError(f"{path} holds unequal images ({labels}): name one with --key")

    sciences, spare = {i: Science(i, file[i].shape) for i in chosen}, []
    for index, role in roles.items():
        owner = _owner(file, index, banded or plain) if role in ("mask", *_NOISE) else None
        if index in sciences or role == "table":
            continue
        if owner in sciences:
            sciences[owner].companions.append((role, index))
        else:
            spare.append(_label(file, index))
    notes = (f"{path}: not used: extension {listed(spare)}",) if spare and not key else ()
    return [list(sciences.values())] if banded else [[s] for s in sciences.values()], notes


def _owner(file: Any, index: int, sciences: list[int]) -> int | None:
    """The image whose noise or mask this is: by name, then by EXTVER, then the last before it."""
    unit = file[index]
    words = set(re.findall(r"[A-Z]+|\d+", unit.name.upper()))

    def closeness(other: int) -> tuple[int, bool, bool, int]:
        shared = words & set(re.findall(r"[A-Z]+|\d+", file[other].name.upper()))
        return len(shared), file[other].ver == unit.ver, other < index, other

    fitting = [i for i in sciences if unit.shape in (file[i].shape, file[i].shape[-2:])]
    return max(fitting, key=closeness, default=None)
