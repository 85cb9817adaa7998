"""python benchmarks/galaxies.py OUT: every method on simulated galaxies, whose truth is known."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from trials import (
    Scores,
    kept_array,
    network_calls,
    read_images,
    scored,
    trained,
    translated,
    with_interval,
    write_table,
)

from sddm_fast.command import application, option
from sddm_fast.errors import InputError
from sddm_fast.io.atomic import read_json
from sddm_fast.io.images import ReadOptions
from sddm_fast.io.normalise import upsample
from sddm_fast.io.sheets import save_sheet
from sddm_fast.metrics.evaluation import Evaluation
from sddm_fast.metrics.score import median_score
from sddm_fast.simulation.pairs import write_pairs
from sddm_fast.simulation.sky import BANDS
from sddm_fast.simulation.surveys import CFHTLS

PAIRED, UNPAIRED = "sdss-to-cfhtls", "cfhtls"
REPORTING_SEED, TUNING_SEED = 1, 2  # the shipped models were trained on seed 0
Trials = dict[str, tuple[str, dict[str, Any]]]

METHODS: Trials = {
    "SDEdit": (UNPAIRED, {"method": "sdedit"}),
    "ILVR": (UNPAIRED, {"method": "ilvr"}),
    "EGSDE": (UNPAIRED, {"method": "egsde"}),
    "SDDM": (UNPAIRED, {}),
    "conditional": (PAIRED, {}),
    "conditional, on block means": (PAIRED, {"manifold": "means"}),
    "conditional, on block moments": (PAIRED, {"manifold": "moments"}),
}
ABLATIONS: Trials = {
    name: (UNPAIRED, settings)
    for name, settings in {
        "SDDM": {},
        "means manifold": {"manifold": "means"},
        "low-pass manifold": {"manifold": "lowpass"},
        **{f"λ = {size}": {"step_size": size} for size in (0.5, 2.0)},
        **{f"λ1 = {value:g}": {"lambda1": value} for value in (5.0, 125.0)},
        "no energy": {"energies": []},
        "plain sum": {"combination": "sum"},
        **{f"policy {policy}": {"policy": policy} for policy in (1, 2)},
        **{f"T0 = {t0}": {"t0": t0} for t0 in (0.4, 0.8)},
        **{f"grid {grid}": {"grid": grid} for grid in (8, 32)},
    }.items()
}


def _schedule(steps: int, eta: float, order: int, spacing: float, **more: Any) -> tuple[str, dict]:
    name = f"{steps} steps, η {eta:g}, order {order}, spacing {spacing:g}"
    name += "".join(f", {key} {value}" for key, value in more.items())
    return name, {"steps": steps, "eta": eta, "order": order, "spacing": spacing, **more}


SCHEDULES: Trials = {
    f"{kind}, {name}": (model, settings)
    for kind, model, schedules in [
        (
            "conditional",
            PAIRED,
            [
                _schedule(25, 1, 1, 1),
                _schedule(25, 1, 1, 2),
                _schedule(12, 1, 1, 2),
                _schedule(12, 0, 1, 2),
                _schedule(12, 1, 2, 1),
                _schedule(12, 1, 2, 2),
                _schedule(8, 1, 2, 2),
            ],
        ),
        (
            "SDDM",
            UNPAIRED,
            [
                _schedule(50, 1, 1, 1, start=1, refinements=4),
                _schedule(25, 1, 1, 1, refinements=4),
                _schedule(25, 1, 1, 1, refinements=0),
                _schedule(10, 1, 1, 1, refinements=2),
                _schedule(10, 1, 1, 2, refinements=2),
                _schedule(10, 1, 2, 1, refinements=2),
                _schedule(10, 1, 2, 2, refinements=2),
            ],
        ),
    ]
    for name, settings in schedules
}
COLUMNS = {
    "RMSE over bicubic's": "rmse_over_bicubic",
    "radius error": "radius_error",
    "r flux bias": "flux_bias_r",
    "r peak bias": "peak_bias_r",
    "g−r error": "colour_error_g-r",
    "peak g−r error": "peak_colour_error_g-r",
    "r sky noise ratio": "sky_noise_ratio_r",
}


def simulated(out: Path, count: int, seed: int) -> Path:
    """A folder of pairs, with the SDSS stamps upsampled beside them."""
    sky = out / f"sky-{seed}-{count}"
    if not all((sky / name).exists() for name in ("sdss.npy", "cfhtls.npy", "catalogue.csv")):
        write_pairs(sky, count, seed)
    kept_array(
        sky / "bicubic.npy", lambda: upsample(torch.from_numpy(np.load(sky / "sdss.npy")), 2) / 4
    )
    return sky


def photometry(results: Path, source: Path, truth: Path | None, arcseconds: float) -> Evaluation:
    evaluation = Evaluation(results, ReadOptions(), BANDS)
    evaluation.score_photometry(source, truth, arcseconds / CFHTLS.pixel_scale)
    return evaluation


def run_trial(sky: Path, name: str, model: str, settings: dict[str, Any]) -> tuple[Path, Scores]:
    source, truth = sky / "sdss.npy", sky / "cfhtls.npy"
    folder = translated(sky, name, source, model, settings, trace=True)
    return folder, scored(
        folder, lambda: photometry(folder / source.name, source, truth, 3).scores, "rmse"
    )


def compare(out: Path, part: str, trials: Trials, sky: Path) -> None:
    baseline = photometry(sky / "bicubic.npy", sky / "sdss.npy", sky / "cfhtls.npy", 3).scores
    rows = {"bicubic": {"calls": "0"} | {c: with_interval(baseline[k]) for c, k in COLUMNS.items()}}
    sheet = {"SDSS": read_images(sky / "sdss.npy", 8)}
    for name, (model, settings) in trials.items():
        folder, scores = run_trial(sky, name, model, settings)
        rows[name] = {"calls": str(network_calls(folder))}
        rows[name] |= {column: with_interval(scores[key]) for column, key in COLUMNS.items()}
        if part == "ablations":
            rows[name]["PNI"] = f"{read_json(folder / 'report' / 'trace.json')['pni']:.3f}"
        label = name.replace(", ", "\n").replace("λ", "lambda").replace("η", "eta")
        sheet[label] = read_images(folder / "sdss.npy", 8)
    count = baseline["rmse"].count
    write_table(out / f"{part}.md", rows, f"Medians of {count} stamps, with 95% intervals.")
    save_sheet(out / f"{part}.png", sheet | {"truth": read_images(sky / "cfhtls.npy", 8)}, False)


def by_band(out: Path, sky: Path) -> None:
    folder, scores = run_trial(sky, "conditional", PAIRED, {})
    rows = {
        f"{label}, {name}": {b: with_interval(scores[f"{prefix}{key}_{b}"]) for b in BANDS}
        for key, label in [("flux_bias", "flux bias"), ("sky_noise_ratio", "sky noise ratio")]
        for prefix, name in [("", "ours"), ("bicubic_", "bicubic")]
    }
    caption = f"{scores['rmse'].count} stamps, {network_calls(folder)} calls. " + "; ".join(
        f"{key} {with_interval(score)}"
        for key, score in scores.items()
        if key.removeprefix("bicubic_").startswith(("rmse_over", "radius", "colour_error"))
    )
    write_table(out / "bands.md", rows, caption)


def real_stamps(out: Path, stamps: Path) -> None:
    """With no truth, each result is held to its own input."""
    rows, sheet = {}, {"SDSS": read_images(stamps, 16)}
    for name, model in [("conditional", PAIRED), ("SDDM", UNPAIRED)]:
        results = translated(out / "real", name, stamps, model, {}) / stamps.name
        errors, sheet[name] = (
            photometry(results, stamps, None, 5).per_image,
            read_images(results, 16),
        )
        rows[name] = {}
        for label, key in [("r flux change", "flux_bias_r"), ("g−r shift", "colour_shift_g-r")]:
            rows[name][label] = with_interval(median_score(errors[key]))
            rows[name][f"median size of {label}"] = f"{np.nanmedian(np.abs(errors[key])):.3f}"
            rows[name][f"worst {label}"] = f"{errors[key][np.nanargmax(np.abs(errors[key]))]:.3f}"
    write_table(out / "real.md", rows, f"{len(errors['rmse'])} stamps, in a radius of 5″.")
    save_sheet(out / "real.png", sheet, False)


def galaxies(
    out: Path,
    part: Annotated[
        list[str] | None, option("bands, methods, ablations or schedules; by default all.")
    ] = None,
    count: Annotated[int, typer.Option(min=2, help="Stamps a setting.")] = 32,
    band_count: Annotated[int, typer.Option(min=2, help="Stamps for the bands part.")] = 200,
    extractor_steps: Annotated[int, typer.Option(min=1, help="For EGSDE's classifier.")] = 200,
    real: Annotated[Path | None, option("Instead, a stack of real ugriz SDSS stamps.")] = None,
) -> None:
    """Compare methods, ablations and schedules with the shipped galaxy models."""
    if real:
        return real_stamps(out, real)
    for name in part or ["bands", "methods", "ablations", "schedules"]:
        if name == "bands":
            by_band(out, simulated(out, band_count, REPORTING_SEED))
        elif name == "methods":
            tuning = simulated(out, count, TUNING_SEED)
            extractor = trained(
                tuning / f"extractor-{extractor_steps}",
                tuning / "cfhtls.npy",
                classify=tuning / "bicubic.npy",
                steps=extractor_steps,
            )
            egsde = {"EGSDE": (UNPAIRED, METHODS["EGSDE"][1] | {"extractor": extractor})}
            compare(out, name, METHODS | egsde, simulated(out, count, REPORTING_SEED))
        elif name == "ablations":
            compare(out, name, ABLATIONS, simulated(out, count, REPORTING_SEED))
        elif name == "schedules":
            compare(out, name, SCHEDULES, simulated(out, count, TUNING_SEED))
        else:
            raise InputError(f"there is no part called {name}")


if __name__ == "__main__":
    application(galaxies)()
