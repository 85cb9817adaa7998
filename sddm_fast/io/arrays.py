"""Arrays in .npy, .npz, HDF5 and TIFF files: one image or a stack, bands first or last."""

import functools
import itertools
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from sddm_fast.errors import InputError, require
from sddm_fast.io.atomic import replacing
from sddm_fast.io.images import WHOLE, ReadOptions, Stack, Window, check_size, quantise, unit_range
from sddm_fast.io.npy import npy_writer
from sddm_fast.io.pictures import fitted_sides, resize

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
TIFF_SUFFIXES = (".tif", ".tiff")
SUFFIXES = (".npy", ".npz", *HDF5_SUFFIXES, *TIFF_SUFFIXES)
LAYOUTS = ("hw", "chw", "hwc", "nhw", "nchw", "nhwc")
MAX_LOADED_BYTES = 2**31  # .npz and TIFF are read whole
_MOST_BANDS, _LEAST_SIDE = 16, 8  # what a guess at the layout may assume

Header = tuple[tuple[int, ...], np.dtype]


class Array(Stack):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.paths, self.suffix = (path,), path.suffix.lower()
        headers, layout = self._headers()
        self.key = _choose_key(path, headers, options.key)
        stored, self.dtype = headers[self.key]
        if self.dtype.kind not in "buif":
            raise InputError(f"{path} holds {self.dtype} values, not real numbers")
        self.layout = _choose_layout(path, stored, options.layout or layout, options.channels)
        sizes = dict(zip(self.layout, stored, strict=True))
        self.count, self.shape = sizes.get("n", 1), (sizes.get("c", 1), sizes["h"], sizes["w"])
        self.pictures = self.dtype == np.uint8 if options.pictures is None else options.pictures
        if self.count == 0:
            raise InputError(f"{path} holds no images")
        check_size(path, self.shape)
        self.stored_sides, self.crop = self.shape[1:], options.crop
        if self.pictures:
            self.shape = (self.shape[0], *fitted_sides(self.stored_sides, options))
            check_size(path, self.shape)
        whole = self.suffix in (".npz", *TIFF_SUFFIXES)
        if whole and np.prod(stored, dtype=float) * self.dtype.itemsize > MAX_LOADED_BYTES:
            raise InputError(f"{path} is over 2 GiB unpacked: save it as .npy or HDF5")

    def _headers(self) -> tuple[dict[str, Header], str | None]:
        """Each array's shape and type, and the layout if the file states it."""
        path, headers = self.paths[0], {}
        if self.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                for name in (name for name in archive.namelist() if name.endswith(".npy")):
                    with archive.open(name) as file:
                        first = np.lib.format.read_magic(file) == (1, 0)
                        npy = np.lib.format
                        header = (
                            npy.read_array_header_1_0 if first else npy.read_array_header_2_0
                        )(file)
                        headers[name.removesuffix(".npy")] = header[0], header[2]
        elif self.suffix in HDF5_SUFFIXES:
            h5py = require("h5py", "science")

            def note(name: str, node: Any) -> None:
                if isinstance(node, h5py.Dataset) and node.shape:
                    headers[name] = node.shape, node.dtype

            with h5py.File(path, "r", locking=False) as file:
                file.visititems(note)
        elif self.suffix in TIFF_SUFFIXES:
            with tifffile.TiffFile(path) as tiff:
                series = tiff.series[0]
                stated = {"YXS": "hwc", "SYX": "chw", "CYX": "chw"}.get(series.axes)
                return {"": (series.shape, series.dtype)}, stated
        else:
            array = np.load(path, mmap_mode="r")
            headers[""] = array.shape, array.dtype
            # Parsing the header again for each read would cost more than the read.
            order = "F" if np.isfortran(array) else "C"
            self.mapping: Any = (array.dtype, "r", array.offset, array.shape, order)
        return headers, None

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        # Opened anew for each read, so that pages already read do not pile up in memory.
        path = self.paths[0]
        if self.suffix in HDF5_SUFFIXES:
            with require("h5py", "science").File(path, "r", locking=False) as file:
                yield file[self.key]
        elif self.suffix == ".npy":
            yield np.memmap(str(path), *self.mapping)
        else:
            yield _load_whole(path, self.key, path.stat().st_mtime_ns)

    def _read(self, index: int, window: Window) -> np.ndarray:
        if self.shape[1:] == self.stored_sides:
            values = self._read_stored(index, window)
            return unit_range(values) if self.pictures else values
        image = resize(self._read_stored(index, WHOLE), self.shape[1:], self.crop)
        return image[:, window[0], window[1]]

    def _read_stored(self, index: int, window: Window) -> np.ndarray:
        cuts = {"n": index, "c": slice(None), "h": window[0], "w": window[1]}
        with self._opened() as array:
            values = np.asarray(array[tuple(cuts[axis] for axis in self.layout)])
        if "c" not in self.layout:
            return values[None]
        return np.moveaxis(values, -1, 0) if self.layout.endswith("c") else values

    def write(
        self, paths: list[Path], images: Iterable[np.ndarray], scale: int, gain: float
    ) -> None:
        whole = self.pictures and self.dtype.kind == "u"
        dtype = self.dtype.newbyteorder("=") if whole else np.dtype(np.float32)
        remaining = iter(images)
        first = next(remaining)
        layout = self.layout
        if "c" not in layout and len(first) > 1:
            layout = layout.replace("h", "ch")
        sizes = dict(zip("nchw", (self.count, *first.shape), strict=True))
        shape = tuple(sizes[axis] for axis in layout)

        def stored() -> Iterator[np.ndarray]:
            for image in itertools.chain([first], remaining):
                image = np.moveaxis(image, 0, -1) if layout.endswith("c") else image
                image = quantise(image, dtype) if whole else image.astype(dtype)
                yield image.reshape(shape[1:] if "n" in layout else shape)

        if self.suffix in (".npy", ".npz"):
            with npy_writer(paths[0], shape, dtype, self.key) as append:
                for image in stored():
                    append(image)
            return
        with replacing(paths[0]) as temporary:
            if self.suffix in TIFF_SUFFIXES:
                planes = "contig" if layout.endswith("c") and sizes["c"] > 1 else None
                colours = "rgb" if planes and self.pictures and sizes["c"] == 3 else "minisblack"
                values = np.stack(list(stored())).reshape(shape)
                tifffile.imwrite(temporary, values, photometric=colours, planarconfig=planes)
                return
            with require("h5py", "science").File(temporary, "w") as file:
                dataset = file.create_dataset(self.key, shape, dtype, track_times=False)
                for index, image in enumerate(stored()):
                    dataset[index if "n" in layout else ...] = image


@functools.lru_cache(maxsize=2)  # a pair of stacks
def _load_whole(path: Path, key: str, modified: int) -> np.ndarray:
    if not key:
        return tifffile.imread(path)
    with np.load(path) as archive:
        return archive[key]


def _choose_key(path: Path, headers: dict[str, Header], key: str | None) -> str:
    if "" in headers:
        return ""
    if key is not None and key.lstrip("/") in headers:
        return key.lstrip("/")
    images = [name for name, (shape, _) in headers.items() if len(shape) in (2, 3, 4)]
    if key is None and len(images) == 1:
        return images[0]
    names = ", ".join(images or headers) or "no arrays"
    raise InputError(f"{path} holds {names}: name the images with --key")


def _choose_layout(
    path: Path, shape: tuple[int, ...], layout: str | None, bands: int | None
) -> str:
    possible = [name for name in LAYOUTS if len(name) == len(shape)]
    if not possible:
        raise InputError(f"{path} has shape {shape}, but images have 2, 3 or 4 axes")
    if layout is not None:
        if layout not in possible:
            raise InputError(f"{path} has shape {shape}: --layout must be {' or '.join(possible)}")
        return layout

    # Layouts that differ only in an axis of length 1 mean the same.
    meanings: dict[tuple[int, ...], str] = {}
    for name in possible:
        sizes = dict(zip(name, shape, strict=True))
        count = sizes.get("c", 1)
        if count == bands or (bands is None and count <= _MOST_BANDS):
            meanings.setdefault(
                (
                    min(sizes["h"], sizes["w"]),
                    count,
                    sizes.get("n", 1),
                    name.endswith("c") and count > 1,
                ),
                name,
            )
    likely = [name for meaning, name in meanings.items() if meaning[0] >= _LEAST_SIDE]
    if len(likely) == 1 or len(possible) == 1:
        return (likely or possible)[0]
    if not meanings and bands is not None:
        raise InputError(f"{path} has shape {shape}, but the model takes {bands} bands")
    raise InputError(
        f"{path} has shape {shape}, which leaves the axis order open: "
        f"pass --layout {' or '.join(likely or possible)}"
    )
