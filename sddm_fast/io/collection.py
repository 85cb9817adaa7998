"""All the images under a path, as one numbered sequence."""

import hashlib
from pathlib import Path

import numpy as np

from sddm_fast.errors import InputError
from sddm_fast.io.find import find_sources, group_bands, open_source
from sddm_fast.io.images import WHOLE, ReadOptions, Stack, Window
from sddm_fast.io.normalise import fill_holes


class Collection:
    def __init__(
        self,
        path: Path,
        options: ReadOptions,
        bands: tuple[str, ...] = (),
        skip: Path | None = None,
    ) -> None:
        sources = group_bands(find_sources([path], skip), bands)
        sources.sort(key=lambda source: source.name)
        self.path, self.names = path, [source.name for source in sources]
        self.stacks = [open_source(source, options) for source in sources]
        self.ends = np.cumsum([stack.count for stack in self.stacks])
        first = self.stacks[0]
        self.pictures, self.channels = first.pictures, max(s.shape[0] for s in self.stacks)
        self.side = min(min(stack.shape[1:]) for stack in self.stacks)
        for stack in self.stacks:
            if stack.pictures != first.pictures:
                raise InputError(
                    f"{first.paths[0]} and {stack.paths[0]} mix pictures with physical data"
                )
            if stack.shape[0] != first.shape[0] and not self.pictures:
                raise InputError(
                    f"{first.paths[0]} has {first.shape[0]} bands but {stack.paths[0]} has "
                    f"{stack.shape[0]}: every image needs the same"
                )

    def __len__(self) -> int:
        return int(self.ends[-1])

    def locate(self, index: int) -> tuple[Stack, int]:
        file = int(self.ends.searchsorted(index, side="right"))
        return self.stacks[file], index - int(self.ends[file]) + self.stacks[file].count

    def read(self, index: int, window: Window = WHOLE) -> tuple[np.ndarray, np.ndarray]:
        """The image with its holes filled, and the holes."""
        stack, inside = self.locate(index)
        return fill_holes(stack.read(inside, window))

    def fingerprint(self) -> str:
        """Cheap at any size: the names, the shapes, and a few of the images."""
        digest = hashlib.sha256(repr([(s.count, s.shape) for s in self.stacks]).encode())
        digest.update(repr(self.names if len(self.names) > 1 else "").encode())
        for index in np.linspace(0, len(self) - 1, 8).astype(int):
            digest.update(self.read(index, (slice(64), slice(64)))[0].round(4).tobytes())
        return digest.hexdigest()[:16]
