"""Skies that are drawn in closed form, so that tests of survey data need no simulator."""

import numpy as np

SDSS_NOISE = np.array([0.043, 0.019, 0.030, 0.048, 0.169])[:, None, None]
COLOURS = np.array([0.2, 0.55, 1.0, 1.4, 1.8])[:, None, None]


def moffat(sides, fwhm, at=(0.0, 0.0), beta=3.5, stretch=1.0):
    """Of unit flux, `at` so many pixels from the middle, and longer along the rows by `stretch`."""
    y, x = np.indices(sides) - (np.array(sides)[:, None, None] - 1) / 2
    alpha_squared = fwhm**2 / 4 / (2 ** (1 / beta) - 1)
    squared = (y - at[0]) ** 2 * stretch + (x - at[1]) ** 2 / stretch
    return (beta - 1) / (np.pi * alpha_squared) * (1 + squared / alpha_squared) ** -beta


def sdss_stamp(light, seed=0):
    """ugriz, from the r band's light."""
    return np.random.default_rng(seed).normal(light * COLOURS, SDSS_NOISE).astype(np.float32)


def galaxy(sides=(48, 48), flux=150.0):
    return flux * moffat(sides, 6, stretch=1.7, beta=3)
