"""Scores a folder of results."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from sddm_fast.errors import InputError
from sddm_fast.io.atomic import check_version, replacing
from sddm_fast.io.collection import Collection
from sddm_fast.io.find import find_sources, group_bands, open_source
from sddm_fast.io.images import ReadOptions, reading
from sddm_fast.io.normalise import fill_holes, upsample
from sddm_fast.io.pictures import resize
from sddm_fast.metrics import distances, faithfulness, photometry
from sddm_fast.metrics.features import SCORE_NAMES, Features
from sddm_fast.metrics.score import Score, mean_score, median_score

STATISTICS_VERSION = 1


@dataclass
class Evaluation:
    path: Path
    options: ReadOptions
    bands: tuple[str, ...] = ()
    scores: dict[str, Score] = field(default_factory=dict)
    per_image: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.outputs = Collection(self.path, replace(self.options, crop=False), self.bands)

    def pairs(self, path: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each output with its partner of the same name and index, brought to the output's size."""
        partners = {
            source.name: source
            for source in group_bands(find_sources([path], self.path), self.bands)
        }
        names = self.outputs.names
        if path.is_file() and len(names) == 1:
            partners = dict(zip(names, partners.values(), strict=True))
        if lone := [name for name in names if name not in partners]:
            raise InputError(
                f"{len(lone)} outputs have no partner of their name in {path}, among them {lone[0]}"
            )
        if len(partners) > len(names):
            self.notes.append(f"{len(partners) - len(names)} files in {path} have no output")
        for name, stack in zip(names, self.outputs.stacks, strict=True):
            channels, *sides = stack.shape
            partner = open_source(
                partners[name],
                replace(self.options, channels=channels, pictures=stack.pictures, size=min(sides)),
            )
            scale = sides[0] // partner.shape[1]
            fits = stack.pictures or [n * scale for n in partner.shape[1:]] == sides
            if partner.count != stack.count or not fits:
                raise InputError(
                    f"{stack.paths[0]} and {partner.paths[0]} differ in count or shape"
                )
            for index in range(stack.count):
                other = partner.read(index)
                if stack.pictures:
                    other = resize(other, stack.shape[1:])
                elif scale > 1:
                    other = upsample(torch.from_numpy(fill_holes(other)[0])[None], scale)[0].numpy()
                    other /= scale**2 if partner.per_pixel else 1
                yield stack.read(index), other

    def score_faithfulness(self, source: Path) -> None:
        measures = (faithfulness.ssim, faithfulness.psnr, faithfulness.l2)
        for output, original in self.pairs(source):
            for measure in measures:
                self.per_image[measure.__name__].append(measure(output, original))
        self.scores |= {m.__name__: mean_score(self.per_image[m.__name__]) for m in measures}

    def score_photometry(self, source: Path | None, truth: Path | None, radius: float) -> None:
        """Against the truth if there is one, and then the source gives a bicubic baseline."""
        reference = truth or source
        assert reference is not None
        bands = self.bands or tuple(f"band{i}" for i in range(self.outputs.channels))
        if len(bands) != self.outputs.channels:
            raise InputError(
                f"--bands names {len(bands)} bands, but the outputs have {self.outputs.channels}"
            )
        baselines = self.pairs(source) if source and truth else None
        for output, true in self.pairs(reference):
            errors = photometry.compare(output, true, radius, bands)
            if baselines:
                plain = photometry.compare(next(baselines)[1], true, radius, bands)
                errors["rmse_over_bicubic"] = (
                    errors["rmse"] / plain["rmse"] if plain["rmse"] else np.nan
                )
                errors |= {f"bicubic_{name}": value for name, value in plain.items()}
            for name, value in errors.items():
                self.per_image[name].append(value)
        self.scores |= {name: median_score(values) for name, values in self.per_image.items()}

    def score_realism(
        self, target: Path, weights: dict[str, str | None], device: torch.device, save: Path | None
    ) -> None:
        """`weights` names the networks to use. One that cannot be had becomes a note."""
        saved, pictures = _read_statistics(target), None
        if not saved:
            pictures = Collection(target, replace(self.options, size=self.outputs.side))
        if len(self.outputs) < 2 or (pictures and len(pictures) < 2):
            self.notes.append("distances need at least two images on each side")
            return
        for name, location in weights.items():
            frechet_name, kernel_name = SCORE_NAMES[name]
            try:
                if (
                    not pictures
                    and name not in saved
                    and not (name == "inception" and "mu" in saved)
                ):
                    raise InputError(f"{target} holds no {name} statistics")
                network = Features(name, location, device)
            except InputError as error:
                self.notes.append(f"no {frechet_name} or {kernel_name}: {error}")
                continue
            ours = network(_images(self.outputs))
            if pictures:
                saved[name] = network(_images(pictures))
            if name in saved:
                self.scores[frechet_name] = distances.frechet_score(
                    ours, distances.gaussian(saved[name])
                )
                self.scores[kernel_name] = distances.kernel_score(ours, saved[name])
                self.notes.append(
                    f"{name}: {len(ours)} outputs against {len(saved[name])} target images"
                )
            else:
                self.scores[frechet_name] = distances.frechet_score(
                    ours, (saved["mu"], saved["sigma"])
                )
                self.notes.append(f"no {kernel_name}: {target} holds a mean and covariance alone")
        if save and saved:
            with replacing(save) as path, path.open("wb") as file:
                np.savez(file, **saved | {"sddm_fast_statistics": STATISTICS_VERSION})  # type: ignore[arg-type]


def _images(collection: Collection) -> Iterator[np.ndarray]:
    return (collection.read(index)[0] for index in range(len(collection)))


def _read_statistics(path: Path) -> dict[str, np.ndarray]:
    """Our saved features, or pytorch-fid's mu and sigma; nothing if the path holds images."""
    if path.suffix.lower() != ".npz" or not path.is_file():
        return {}
    with reading(path), np.load(path) as file:
        if "sddm_fast_statistics" in file:
            check_version(path, int(file["sddm_fast_statistics"]), STATISTICS_VERSION)
        return dict(file) if "sddm_fast_statistics" in file or {"mu", "sigma"} <= set(file) else {}
