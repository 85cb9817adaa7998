"""A figure with its 95% confidence interval."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Z95 = 1.96
Row = dict[str, float]  # one image's scores


class Score(NamedTuple):
    value: float
    low: float
    high: float
    count: int  # type: ignore[assignment]


def with_error(value: float, standard_error: float, count: int) -> Score:
    return Score(
        float(value),
        float(value - Z95 * standard_error),
        float(value + Z95 * standard_error),
        count,
    )


def mean_score(values: ArrayLike) -> Score:
    x = np.asarray(values, float)
    return with_error(x.mean(), x.std(ddof=1) / len(x) ** 0.5 if len(x) > 1 else np.nan, len(x))


def median_score(values: ArrayLike) -> Score:
    """Of the finite values. The interval comes from ranks, so it assumes no distribution."""
    x = np.asarray(values, float)
    x = x[np.isfinite(x)]
    if not len(x):
        return Score(np.nan, np.nan, np.nan, 0)
    reach = min(Z95 / 2 / len(x) ** 0.5, 0.5)
    median, low, high = np.quantile(x, [0.5, 0.5 - reach, 0.5 + reach]).tolist()
    return Score(median, low, high, len(x))


def jackknife_variance(leave_one_out: ArrayLike) -> float:
    x = np.asarray(leave_one_out, float)
    return float((len(x) - 1) * x.var())


def mean_row(rows: list[Row]) -> Row:
    return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
