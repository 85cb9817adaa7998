"""An evaluation as a table, as JSON and as a plot."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from sddm_fast.io.sheets import plotting
from sddm_fast.metrics.evaluation import Evaluation

_PLOTTED = ("ssim", "psnr", "l2", "rmse_over_bicubic", "radius_error", "flux_bias", "colour_shift")


def table(e: Evaluation) -> str:
    width = max(map(len, e.scores), default=5)
    lines = [f"{'score':<{width}} {'value':>10}  {'95% interval':^23} images"]
    for name, s in e.scores.items():
        lines.append(
            f"{name:<{width}} {s.value:>10.4g}  {s.low:>10.4g} to {s.high:<9.4g} {s.count:>6}"
        )
    return "\n".join(lines + e.notes)


def summary(e: Evaluation) -> dict[str, Any]:
    def number(value: float) -> float | None:
        return value if math.isfinite(value) else None

    return {
        "sddm_fast_scores": 1,
        "count": len(e.outputs),
        **dict.fromkeys(("ssim", "psnr", "l2", "fid", "kid")),
        **{name: number(score.value) for name, score in e.scores.items()},
        "intervals": {name: [number(s.low), number(s.high)] for name, s in e.scores.items()},
        "notes": e.notes,
    }


def plot(e: Evaluation, path: Path) -> None:
    """Histograms of the per-image scores, one panel for each family."""
    families = {
        f: names for f in _PLOTTED if (names := [n for n in e.per_image if n.startswith(f)])
    }
    with plotting(path, len(families)) as panels:
        for axes, (family, names) in zip(panels, families.items(), strict=True):
            values = [np.array(e.per_image[name]) for name in names]
            values = [v[np.isfinite(v)] for v in values]
            if len(every := np.concatenate(values)):
                span = np.quantile(every, [0.01, 0.99])
                labels = [name.removeprefix(f"{family}_").replace("$", r"\$") for name in names]
                axes.hist([v.clip(*span) for v in values], 20, histtype="step", label=labels)
                axes.legend()
            axes.set(xlabel=family, ylabel="images")
