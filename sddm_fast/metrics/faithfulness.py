"""How closely a result follows its source. Both are (C, H, W), from 0 to 1."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sddm_fast.errors import InputError

_WINDOW = np.exp(-0.5 * (np.arange(-5, 6) / 1.5) ** 2)
_WINDOW /= _WINDOW.sum()
_LEAST_ERROR = 1e-10  # so that equal images score 100 dB, and a mean stays finite


def _local_mean(x: np.ndarray) -> np.ndarray:
    for axis in (1, 2):
        x = sliding_window_view(x, len(_WINDOW), axis) @ _WINDOW
    return x


def ssim(a: np.ndarray, b: np.ndarray) -> float:
    """Wang et al. 2004: a Gaussian window, no padding, population covariances."""
    if min(a.shape[1:]) < len(_WINDOW):
        raise InputError(f"SSIM needs images of at least 11x11 pixels, not {a.shape[1:]}")
    a, b = a.astype(float), b.astype(float)
    mean_a, mean_b = _local_mean(a), _local_mean(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance, variances = _local_mean(a * b) - product, _local_mean(a * a + b * b) - squares
    c1, c2 = 0.01**2, 0.03**2
    return float(
        ((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))).mean()
    )


def l2(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.linalg.norm(a.astype(float) - b))


def psnr(a: np.ndarray, b: np.ndarray) -> float:
    return float(-10 * np.log10(max(l2(a, b) ** 2 / a.size, _LEAST_ERROR)))
