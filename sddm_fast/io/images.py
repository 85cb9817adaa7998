"""What every format offers: a stack of (bands, height, width) images, and a way to write one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sddm_fast.errors import InputError, first_line

MAX_VALUES = 2**25  # in one array or FITS image, over all its bands
WHOLE = (slice(None), slice(None))
Window = tuple[slice, slice]


@dataclass(frozen=True)
class ReadOptions:
    channels: int | None = None  # what the model takes, if there is one
    pictures: bool | None = None  # whether it is a picture model
    size: int | None = None  # pictures' shorter side
    crop: bool = False  # pictures: keep the central square
    key: str | None = None
    layout: str | None = None


class Stack:
    """Opening reads headers alone and keeps no file open, so a stack is cheap to hold and send."""

    paths: tuple[Path, ...]
    count: int = 1
    shape: tuple[int, ...]  # of each image as `read` returns it
    pictures: bool = False  # values run from 0 to 1
    per_pixel: bool = True  # values are fluxes, not surface brightnesses

    def _read(self, index: int, window: Window) -> np.ndarray:
        raise NotImplementedError

    def write(
        self, paths: list[Path], images: Iterable[np.ndarray], scale: int, gain: float
    ) -> None:
        """Writes results in this format: `scale` times finer, in units `gain` times ours."""
        raise NotImplementedError

    def read(self, index: int = 0, window: Window = WHOLE) -> np.ndarray:
        with reading(self.paths[0]):
            return np.array(self._read(index, window), dtype=np.float32, order="C")

    def label(self, index: int) -> str:
        return f"{self.paths[0]}[{index}]" if self.count > 1 else str(self.paths[0])


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Decoders raise all kinds of errors on a damaged file; each becomes a line that names it."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error


def check_size(path: Path, shape: tuple[int, ...]) -> None:
    if not 0 < np.prod(shape, dtype=float) <= MAX_VALUES:
        raise InputError(
            f"{path} holds an image of shape {shape}; the limit is 1 to {MAX_VALUES:,} values. "
            "Cut it into smaller fields"
        )


def unit_range(values: np.ndarray) -> np.ndarray:
    """Unsigned integers as a share of their type's full range."""
    if values.dtype.kind == "u":
        return values.astype(np.float32) / np.iinfo(values.dtype).max
    return values.astype(np.float32)


def quantise(image: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.rint(np.nan_to_num(image).astype(float).clip(0, 1) * np.iinfo(dtype).max).astype(
        dtype
    )
