"""python benchmarks/cat_to_dog.py DATA OUT: realism against faithfulness and cost, at 32 px."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from trials import (
    Scores,
    kept_array,
    network_calls,
    read_images,
    trained,
    translated,
    with_interval,
    write_table,
)

from sddm_fast.command import application, option
from sddm_fast.errors import InputError
from sddm_fast.io.sheets import plotting, save_sheet
from sddm_fast.metrics.distances import kernel_score
from sddm_fast.metrics.faithfulness import ssim
from sddm_fast.metrics.features import Features
from sddm_fast.metrics.score import mean_score
from sddm_fast.models.loading import find_device

Trials = dict[str, dict[str, Any]]

# The paper's 100 steps from pure noise and four refinements, at the default T0 and grid.
LONG = {
    "100 steps from noise": {"steps": 100, "start": 1, "refinements": 4, "order": 1, "spacing": 1}
}


def _schedule(steps: int, refinements: int, order: int, spacing: float = 1, **more: Any) -> Trials:
    name = f"{steps} steps, {refinements} refinements, order {order}, spacing {spacing:g}"
    name += "".join(f", {key} {value}" for key, value in more.items())
    return {
        name: {
            "steps": steps,
            "refinements": refinements,
            "order": order,
            "spacing": spacing,
            **more,
        }
    }


SEARCH: Trials = {
    **LONG,
    **_schedule(16, 4, 1),
    **_schedule(8, 2, 1),
    **_schedule(8, 2, 1, 2),
    **_schedule(8, 2, 2),
    **_schedule(8, 2, 2, 2),
    **_schedule(8, 0, 2, 2),
    **_schedule(8, 4, 2),
    **_schedule(8, 4, 2, 2),
    **_schedule(6, 4, 2),
    **_schedule(4, 4, 2),
    **_schedule(8, 2, 2, 2, start=0.22),
}
CALLS: Trials = {
    **LONG,
    "SDDM": {},
    **{f"SDDM, {steps} steps": {"steps": steps} for steps in (4, 8, 16)},
}
# Each method's default (None), and two other strengths.
STRENGTHS: dict[str, Trials] = {
    method: {
        f"{method}, {key} {value}" if value else method: {"method": method.lower(), key: value}
        for value in values
    }
    for method, key, values in [
        ("SDDM", "t0", (0.07, None, 0.2)),
        ("SDEdit", "t0", (None, 0.2, 0.3)),
        ("EGSDE", "t0", (None, 0.2, 0.3)),
        ("ILVR", "lowpass", (4, None, 16)),
    ]
}


@dataclass
class Study:
    data: Path
    out: Path
    model: str

    @cached_property
    def network(self) -> Features:
        return Features("dinov2", None, find_device("auto"))

    def features(self, images: Path, kept: Path) -> np.ndarray:
        return np.load(kept_array(kept, lambda: self.network(read_images(images))))

    def cats(self, split: str, count: int) -> Path:
        def first() -> np.ndarray:
            return np.load(self.data / f"{split}_cat.npz")["images"][:count]

        return kept_array(self.out / f"{split}-{count}" / "cats.npy", first)

    def results(self, cats: Path, name: str, settings: dict[str, Any]) -> Path:
        return translated(cats.parent, name, cats, self.model, settings) / cats.name

    def scores(self, cats: Path, results: Path, baseline: Path | None = None) -> Scores:
        """With a baseline, each score is the difference from its score, image by image."""

        def measured(path: Path) -> tuple[np.ndarray, np.ndarray]:
            pairs = zip(read_images(path), read_images(cats), strict=True)
            kept = path.parent / "report" / "features.npy"
            return np.array([ssim(*pair) for pair in pairs]), self.features(path, kept)

        dogs = self.features(self.data / "test_dog.npz", self.out / "dog-features.npy")
        (ours, features), (theirs, others) = (
            measured(results),
            measured(baseline) if baseline else (0, None),
        )
        return {"SSIM": mean_score(ours - theirs), "KD": kernel_score(features, dogs, others)}

    def schedules(self, part: str, cats: Path, trials: Trials) -> None:
        results = {name: self.results(cats, name, settings) for name, settings in trials.items()}
        long, rows, points = results[next(iter(LONG))], {}, []
        for name, path in results.items():
            calls, scores = network_calls(path.parent), self.scores(cats, path)
            rows[name] = {"calls": str(calls)} | {k: with_interval(s) for k, s in scores.items()}
            if path != long:
                changes = self.scores(cats, path, long)
                rows[name] |= {f"change in {k}": with_interval(s) for k, s in changes.items()}
            points.append((calls, scores))
        self.report(part, cats, rows, results)
        with plotting(self.out / f"{part}.png", 2) as panels:
            for axes, key in zip(panels, ("KD", "SSIM"), strict=True):
                curve(axes, sorted((calls, scores[key]) for calls, scores in points))
                axes.set(xscale="log", xlabel="network calls", ylabel=key)

    def strengths(self, cats: Path, extractor: str) -> None:
        untouched = with_interval(self.scores(cats, cats)["KD"])
        rows = {"the cats themselves": {"calls": "0", "SSIM": "1", "KD": untouched}}
        results = {}
        with plotting(self.out / "methods.png") as (axes,):
            for method, trials in STRENGTHS.items():
                points = []
                for name, settings in trials.items():
                    more = {"extractor": extractor} if method == "EGSDE" else {}
                    results[name] = path = self.results(cats, name, settings | more)
                    scores = self.scores(cats, path)
                    rows[name] = {"calls": str(network_calls(path.parent))}
                    rows[name] |= {key: with_interval(score) for key, score in scores.items()}
                    points.append((scores["SSIM"].value, scores["KD"]))
                curve(axes, sorted(points), method)
            axes.set(xlabel="SSIM to the cat", ylabel="KD to real dogs")
            axes.legend()
        self.report("methods", cats, rows, results)

    def report(self, part: str, cats: Path, rows: dict, results: dict[str, Path]) -> None:
        caption = f"{len(np.load(cats))} cats; 95% intervals. KD is the kernel distance on DINOv2."
        write_table(self.out / f"{part}.md", rows, caption)
        sheet = {name.replace(", ", "\n"): read_images(path, 8) for name, path in results.items()}
        save_sheet(self.out / f"{part}-sheet.png", {"cat": read_images(cats, 8)} | sheet, True)


def curve(axes: Any, points: list[tuple], label: str | None = None) -> None:
    x, scores = zip(*points, strict=True)
    errors = [(score.high - score.low) / 2 for score in scores]
    axes.errorbar(x, [score.value for score in scores], errors, fmt="o-", capsize=2, label=label)


def cat_to_dog(
    data: Annotated[Path, typer.Argument(help="Holds {train,test}_{cat,dog}.npz, key images.")],
    out: Path,
    part: Annotated[list[str] | None, option("search, calls or methods; by default all.")] = None,
    count: Annotated[int, typer.Option(min=3, help="Test cats.")] = 128,
    tuning_count: Annotated[int, typer.Option(min=3, help="Training cats, for the search.")] = 48,
    init: Annotated[str, option("The model to fine-tune.")] = "google/ddpm-cifar10-32",
    steps: Annotated[int, typer.Option(min=1, help="To fine-tune; 4× for EGSDE.")] = 250,
) -> None:
    """Fine-tune a model on dogs, and compare methods and schedules on cats."""
    dogs = data / "train_dog.npz"
    model = trained(out / "dogs", dogs, init=init, steps=steps, batch_size=8, learning_rate=3e-5)
    study = Study(data, out, model)
    for name in part or ["search", "calls", "methods"]:
        if name == "search":
            study.schedules(name, study.cats("train", tuning_count), SEARCH)
        elif name == "calls":
            study.schedules(name, study.cats("test", count), CALLS)
        elif name == "methods":
            other = data / "train_cat.npz"
            extractor = trained(out / "extractor", dogs, classify=other, steps=4 * steps)
            study.strengths(study.cats("test", count), extractor)
        else:
            raise InputError(f"there is no part called {name}")


if __name__ == "__main__":
    application(cat_to_dog)()
