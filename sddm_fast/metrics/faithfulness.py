"""How closely one picture follows another. Both are (C, H, W), from 0 to 1."""

import numpy as np

from sddm_fast.errors import InputError

_WINDOW = np.exp(-0.5 * (np.arange(-5, 6) / 1.5) ** 2)
_WINDOW /= _WINDOW.sum()
_MARGIN, _STRIP = len(_WINDOW) - 1, 32
# A strip of windows as one matrix, so that BLAS does the work.
_BANDED = np.stack([np.pad(_WINDOW, (row, _STRIP - 1 - row)) for row in range(_STRIP)])
_LEAST_ERROR = 1e-10  # so that equal images score 100 dB, and a mean stays finite


def _banded(length: int) -> np.ndarray:
    return _BANDED[: length - _MARGIN, :length]


def _strips(length: int) -> list[slice]:
    return [slice(start, start + _STRIP + _MARGIN) for start in range(0, length - _MARGIN, _STRIP)]


def _local_mean(strip: np.ndarray) -> np.ndarray:
    rows = (_banded(strip.shape[-2]) @ strip).reshape(-1, strip.shape[-1])
    blocks = [rows[:, columns] for columns in _strips(rows.shape[1])]
    return np.hstack([block @ _banded(block.shape[1]).T for block in blocks]).reshape(
        len(strip), -1
    )


def ssim(a: np.ndarray, b: np.ndarray) -> float:
    """Wang et al. 2004: a Gaussian window, no padding, population covariances."""
    if min(a.shape[1:]) < len(_WINDOW):
        raise InputError(f"SSIM needs images of at least 11x11 pixels, not {a.shape[1:]}")
    c1, c2, total, count = 0.01**2, 0.03**2, 0.0, 0
    for channel in range(len(a)):
        for rows in _strips(a.shape[1]):
            x, y = a[channel, rows].astype(float), b[channel, rows].astype(float)
            mean_x, mean_y, cross, own = _local_mean(np.stack([x, y, x * y, x * x + y * y]))
            product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
            above = (2 * product + c1) * (2 * (cross - product) + c2)
            total += (above / ((squares + c1) * (own - squares + c2))).sum()
            count += len(product)
    return float(total / count)


def l2(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.linalg.norm(np.subtract(a, b, dtype=float)))


def psnr(a: np.ndarray, b: np.ndarray) -> float:
    return float(-10 * np.log10(max(l2(a, b) ** 2 / a.size, _LEAST_ERROR)))


def compare(a: np.ndarray, b: np.ndarray) -> dict[str, float]:
    return {measure.__name__: measure(a, b) for measure in (ssim, psnr, l2)}
