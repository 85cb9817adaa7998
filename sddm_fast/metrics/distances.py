"""Distances between two sets of feature vectors, each (images, features)."""

import numpy as np

from sddm_fast.metrics.score import Score, jackknife_variance, with_error

Gaussian = tuple[np.ndarray, np.ndarray]
_FOLDS, _ROWS_AT_ONCE = 8, 512


def gaussian(features: np.ndarray) -> Gaussian:
    return features.mean(0, dtype=float), np.cov(features.astype(float), rowvar=False)


def _root(covariance: np.ndarray) -> np.ndarray:
    """R with R Rᵀ = covariance, and no more columns than its rank."""
    values, vectors = np.linalg.eigh(covariance)
    kept = values > values[-1] * len(values) * np.finfo(float).eps
    return vectors[:, kept] * np.sqrt(values[kept])


def frechet(a: Gaussian, b: Gaussian, root_b: np.ndarray | None = None) -> float:
    """Heusel et al. 2017. tr √(AB) comes from a symmetric matrix's eigenvalues, so it is real."""
    root = _root(b[1]) if root_b is None else root_b
    cross = np.sqrt(np.linalg.eigvalsh(root.T @ a[1] @ root).clip(0)).sum()
    return float(np.square(a[0] - b[0]).sum() + np.trace(a[1]) + np.trace(b[1]) - 2 * cross)


def frechet_score(x: np.ndarray, target: Gaussian) -> Score:
    """The interval is the spread from the choice of x. It leaves out the bias of a small sample."""
    root, folds = _root(target[1]), np.arange(len(x)) % _FOLDS
    rest = (
        [frechet(gaussian(x[folds != k]), target, root) for k in set(folds)]
        if len(x) > 2
        else [np.nan]
    )
    return with_error(frechet(gaussian(x), target, root), jackknife_variance(rest) ** 0.5, len(x))


def _kernel_sums(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each row of a, the sum of the cubic kernel over b; itself left out, if b is a."""
    sums = np.concatenate(
        [
            ((a[i : i + _ROWS_AT_ONCE] @ b.T / a.shape[1] + 1) ** 3).sum(1)
            for i in range(0, len(a), _ROWS_AT_ONCE)
        ]
    )
    return sums - ((a * a).mean(1) + 1) ** 3 if a is b else sums


def _kernel_terms(x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The unbiased squared MMD, and its values with one of x or one of y left out."""
    x, y, m, n = x.astype(float), y.astype(float), len(x), len(y)
    xx, yy, xy, yx = _kernel_sums(x, x), _kernel_sums(y, y), _kernel_sums(x, y), _kernel_sums(y, x)
    within_x, within_y = xx.sum() / (m * (m - 1)), yy.sum() / (n * (n - 1))

    def without(own: np.ndarray, cross: np.ndarray, other: float) -> np.ndarray:
        left = len(own) - 1
        within = (own.sum() - 2 * own) / (left * (left - 1)) if left > 1 else own * np.nan
        return within + other - 2 * (cross.sum() - cross) / (left * m * n / len(own))

    return (
        within_x + within_y - 2 * xy.sum() / (m * n),
        without(xx, xy, within_y),
        without(yy, yx, within_x),
    )


def kernel_score(x: np.ndarray, y: np.ndarray, baseline: np.ndarray | None = None) -> Score:
    """Bińkowski et al. 2018, on all the images at once, with a jackknife interval.

    With a `baseline` made from the same sources as x, it is x's distance less the baseline's.
    """
    terms: tuple = _kernel_terms(x, y)
    if baseline is not None:
        terms = tuple(a - b for a, b in zip(terms, _kernel_terms(baseline, y), strict=True))
    return with_error(
        terms[0], (jackknife_variance(terms[1]) + jackknife_variance(terms[2])) ** 0.5, len(x)
    )
