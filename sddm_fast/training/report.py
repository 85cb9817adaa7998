"""A run's loss plot and previews."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from sddm_fast.io.collection import Collection
from sddm_fast.io.images import ReadOptions
from sddm_fast.io.sheets import plotting, save_sheet
from sddm_fast.models.model import Model
from sddm_fast.sampling.translate import translate
from sddm_fast.training.data import Batches
from sddm_fast.training.options import TrainOptions

_PREVIEWS = 4


def plot_losses(path: Path, history: list[dict[str, float]]) -> None:
    with plotting(path) as (axes,):
        for name, style in (("training", "-"), ("validation", "o-")):
            points = [(entry["step"], entry[name]) for entry in history if name in entry]
            axes.semilogy(*zip(*points, strict=True), style, label=name)
        axes.set(xlabel="step", ylabel="loss")
        axes.legend()


class Previews:
    """Held-out pairs, SDDM translations of the given sources, or else plain samples."""

    def __init__(self, batches: Batches, o: TrainOptions) -> None:
        model = batches.model
        side = model.size // model.scale
        self.method, self.rows = "sddm", {}

        def corners(collection: Collection, indices: np.ndarray, side: int) -> list[np.ndarray]:
            return [collection.read(i, (slice(side), slice(side)))[0] for i in indices[:_PREVIEWS]]

        if o.preview:
            options = ReadOptions(
                model.source_channels, model.pictures, side, True, o.key, o.layout
            )
            sources = Collection(o.preview, options, model.bands)
            self.rows["source"] = corners(sources, np.arange(len(sources)), min(side, sources.side))
        elif batches.sources is not None:
            held_out = replace(batches, held_out=True).share(batches.targets)
            self.rows["source"] = corners(batches.sources, held_out, side)
            self.rows["target"] = corners(batches.targets, held_out, side * model.scale)
        else:
            self.method = "plain"
            self.blank = np.zeros((_PREVIEWS, model.channels, side, side), np.float32)

    def save(self, path: Path, model: Model) -> None:
        sources = np.stack(self.rows["source"]) if self.rows else self.blank
        steps = None if self.rows else 25
        results = model.decode(
            translate(model, model.encode(torch.from_numpy(sources)), self.method, steps=steps)
        )
        rows = {
            "source": self.rows.get("source"),
            "ours": list(results.numpy()),
            "target": self.rows.get("target"),
        }
        save_sheet(path, {label: row for label, row in rows.items() if row}, model.config.pictures)
