"""Images that go with the sources: masks, noise maps and PSFs.

One serves every source. A stack pairs by index, a folder by name, and a list by position.
"""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from sddm_fast.errors import InputError
from sddm_fast.io.arrays import InMemory
from sddm_fast.io.find import Source, find_sources, group_bands, open_source
from sddm_fast.io.images import ReadOptions, Stack
from sddm_fast.io.names import by_name
from sddm_fast.io.pictures import HeldPicture
from sddm_fast.options import flag_of

COMPANIONS = ("mask", "sigma", "psf", "target_psf")


def held(name: str, value: Any, options: ReadOptions) -> Stack:
    """A PIL image or an array, to be read as a file is."""
    if isinstance(value, Image.Image) and options.pictures:
        return HeldPicture(name, value, options)
    if isinstance(value, Image.Image) and not value.mode.startswith(("I", "F")):
        raise InputError(f"{name} is a picture, but the model takes physical units")
    array = value.detach().cpu().float().numpy() if torch.is_tensor(value) else value
    stack = InMemory(name, np.asanyarray(array), options)
    if options.channels not in (None, stack.shape[0]):
        raise InputError(
            f"{name} has {stack.shape[0]} bands, but the model takes {options.channels}"
        )
    return stack


class Companion:
    def __init__(self, kind: str, given: Any, options: ReadOptions) -> None:
        """`options` are the sources'."""
        self.kind, self.given, self.mask = kind, given, kind == "mask"
        channels, crop = (1, options.crop) if self.mask else (options.channels, False)
        self.options = ReadOptions(channels, self.mask, crop=crop, bands=options.bands)
        self.by_name: dict[str, Source] | None = None
        self.shared: Stack | None = None
        self.read = functools.lru_cache(maxsize=1)(self._read)  # one file often serves all
        if isinstance(given, str | Path):
            sources = group_bands(find_sources([Path(given)]), options.bands)
            if Path(given).is_dir():
                self.by_name = by_name(sources)
            else:
                self.shared = self._open(sources[0])
        elif not isinstance(given, list | tuple):
            self.shared = self._open(given)

    def _open(self, value: Any) -> Stack:
        def opened(options: ReadOptions) -> Stack:
            if isinstance(value, Source):
                return open_source(value, options)
            if isinstance(value, Image.Image):
                value.load()  # now, and not by two readers at once
            return held(self.kind, value, options)

        try:
            return opened(self.options)
        except InputError:
            return opened(replace(self.options, channels=1))  # one may serve every band

    def partner(
        self, source: Source, stack: Stack, place: range, total: int
    ) -> tuple[Stack, range]:
        """The stack that goes with this one, and its images that do.

        A call's sources are counted together in Python: `place` is where these stand in `total`.
        """
        label, flag = stack.paths[0], flag_of(self.kind)
        if self.by_name is not None:
            names = [name for name in (*by_name([source]), *source.plain) if name in self.by_name]
            if not names:
                raise InputError(f"{label} has no {flag} of its name in {self.given}")
            partner = self._open(self.by_name[names[0]])
        elif self.shared is not None:
            partner = self.shared
        elif len(self.given) == total and stack.count > 1:
            partner = self._open(np.stack(self.given[place.start : place.stop]))
        elif len(self.given) in (1, total):
            partner = self._open(self.given[place.start % len(self.given)])
        else:
            raise InputError(f"give one {self.kind}, or one for each of the {total} images")
        if partner.count not in (1, stack.count, total):
            raise InputError(
                f"{partner.paths[0]} holds {partner.count} images, but {label} holds "
                f"{stack.count}: {flag} takes one, or one for each"
            )
        (height, width), (rows, columns) = stack.shape[1:], partner.shape[1:]
        stretched = abs(height * columns - width * rows) > max(height, width) + max(rows, columns)
        if stretched if self.mask else self.kind == "sigma" and (height, width) != (rows, columns):
            raise InputError(
                f"{partner.paths[0]} is {columns}x{rows}, which does not fit {label}: "
                f"{flag} must cover its image"
            )
        return partner, place if partner.count == total > stack.count else range(partner.count)

    def _read(self, partner: Stack, index: int, sides: tuple[int, int]) -> np.ndarray:
        """`sides` are the result's."""
        values = partner.read(index)
        if not self.mask:
            return values
        top = values.max()
        if not (values.min() >= 0 and top <= 1):
            raise InputError(f"{partner.label(index)}: a mask's values must run from 0 to 1")
        if top in (np.float32(1) / 255, np.float32(1) / 65535):  # integers that are 0 or 1
            values /= top
        # Averaging, unlike bicubic, leaves black exactly black.
        shrunk = Image.fromarray(values[0]).resize(sides[::-1], Image.Resampling.BOX)
        return np.array(shrunk)[None].clip(0, 1)
