"""Training images, read on demand. A batch is a function of the seed and its number alone."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sddm_fast.errors import InputError
from sddm_fast.io.collection import Collection
from sddm_fast.io.images import Window
from sddm_fast.io.normalise import BICUBIC_REACH, mirrored, upsample_inside
from sddm_fast.models.config import Diffusion

_SEARCH = 4  # a bright crop is sought in a region this many crops wide


def pair_up(targets: Collection, sources: Collection) -> int:
    """Checks that the two match by name and stack index, and returns the scale between them."""
    if len(targets.names) > 1 or len(sources.names) > 1:
        lone = sorted(set(targets.names) ^ set(sources.names))
        if lone:
            raise InputError(
                f"{len(lone)} files have no partner of the same name in {targets.path} and "
                f"{sources.path}, among them {lone[0]}"
            )
    scale = max(targets.stacks[0].shape[1] // sources.stacks[0].shape[1], 1)
    for target, source in zip(targets.stacks, sources.stacks, strict=True):
        if target.count != source.count:
            raise InputError(
                f"{target.paths[0]} holds {target.count} images but {source.paths[0]} holds "
                f"{source.count}: pairs are matched by index"
            )
        if target.shape[1:] != tuple(side * scale for side in source.shape[1:]):
            raise InputError(
                f"{target.paths[0]} is {target.shape[1:]} but {source.paths[0]} is "
                f"{source.shape[1:]}: every target must be the same whole multiple of its source"
            )
    return scale


@dataclass
class Batches(torch.utils.data.Dataset):
    """Item n is batch n: "target", "known" (1 where it was finite), and "condition" or "label"."""

    targets: Collection
    sources: Collection | None
    others: Collection | None  # a classifier's second domain
    model: Diffusion
    crop: int
    augment: str
    batch_size: int
    seed: int
    held_out: bool = False

    def share(self, collection: Collection) -> np.ndarray:
        """The training images, or those held out; with too few, both are all of them."""
        order = np.random.default_rng(0).permutation(len(collection))
        count = min(len(order) // 20, 64)
        return order if count == 0 else order[:count] if self.held_out else order[count:]

    def __post_init__(self) -> None:
        self.pools = [(c, self.share(c)) for c in (self.targets, self.others) if c is not None]

    def __getitem__(self, number: int) -> dict[str, Tensor]:
        rng = np.random.default_rng([self.seed, number, self.held_out])
        labels = rng.integers(len(self.pools), size=self.batch_size)
        crops = []
        for label in labels:
            collection, pool = self.pools[label]
            crops.append(self._crop(rng, collection, int(pool[rng.integers(len(pool))])))
        target, holes, *source = (
            torch.from_numpy(np.stack(part)) for part in zip(*crops, strict=True)
        )
        batch = {"target": self.model.target.encode(target), "known": (~holes).float()}
        if source:
            enlarged = upsample_inside(source[0], self.model.scale)
            batch["condition"] = self.model.source.encode(enlarged)
        if self.others is not None:
            batch["label"] = torch.from_numpy(labels)
        return batch

    def _crop(self, rng: np.random.Generator, targets: Collection, index: int) -> list[np.ndarray]:
        guide, scale = (targets, 1) if self.sources is None else (self.sources, self.model.scale)
        side = self.crop // scale
        sides = guide.locate(index)[0].shape[1:]
        corner = [int(rng.integers(max(n - _SEARCH * side, 0) + 1)) for n in sides]
        region, holes = guide.read(index, _window(corner, _SEARCH * side))

        at = [int(rng.integers(n - side + 1)) for n in region.shape[1:]]
        if not self.model.pictures and rng.random() < 0.5:
            # Most of a survey is empty sky, so half the crops hold the brightest of a few pixels.
            ys, xs = (rng.integers(n, size=64) for n in region.shape[1:])
            best = region[:, ys, xs].sum(0).argmax()
            spots = zip((ys[best], xs[best]), region.shape[1:], strict=True)
            at = [min(max(int(spot - rng.integers(side)), 0), n - side) for spot, n in spots]

        if self.sources is None:
            parts = [part[:, *_window(at, side)] for part in (region, holes)]
        else:
            rows, columns = (
                mirrored(start, side, n, BICUBIC_REACH)
                for start, n in zip(at, region.shape[1:], strict=True)
            )
            origin = [(a + b) * scale for a, b in zip(corner, at, strict=True)]
            parts = [
                *targets.read(index, _window(origin, self.crop)),
                region.take(rows, 1).take(columns, 2),
            ]
        flips = rng.random(3) < 0.5
        if self.augment != "none" and flips[0]:
            parts = [part[..., ::-1] for part in parts]
        if self.augment == "turns":
            parts = [part[:, ::-1] if flips[1] else part for part in parts]
            parts = [part.swapaxes(1, 2) if flips[2] else part for part in parts]
        return parts


def _window(corner: list[int], side: int) -> Window:
    return slice(corner[0], corner[0] + side), slice(corner[1], corner[1] + side)
