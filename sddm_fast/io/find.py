"""From the paths that a user gives to named sources, and from those to open stacks."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tifffile

from sddm_fast.errors import InputError
from sddm_fast.io import arrays, fits, pictures
from sddm_fast.io.images import ReadOptions, Stack, reading

REPORT = "report"
RECORD = "run.json"
_SUFFIXES = (*fits.SUFFIXES, *arrays.SUFFIXES, *pictures.SUFFIXES)


@dataclass(frozen=True, slots=True)
class Source:
    """One file, or one file per band. Names are relative paths without the suffix."""

    paths: tuple[Path, ...]
    names: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.names[0]

    def result_names(self, stack: Stack) -> list[str]:
        picture = isinstance(stack, pictures.Picture)
        return [
            name + (".png" if picture else suffix_of(path))
            for name, path in zip(self.names, self.paths, strict=True)
        ]


def suffix_of(path: Path) -> str:
    """The known suffix, as the file spells it, or an empty string."""
    known = next((suffix for suffix in _SUFFIXES if path.name.lower().endswith(suffix)), None)
    return path.name[-len(known) :] if known else ""


def _walk(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    skipped = skipped | {folder.resolve()}  # links may lead back up
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if not path.is_dir():
            if suffix_of(path):
                yield path
        elif path.resolve() not in skipped and not (
            path.name == REPORT and (path / RECORD).exists()
        ):
            yield from _walk(path, skipped)


def find_sources(inputs: Sequence[Path], skip: Path | None = None) -> list[Source]:
    """Every image file under the inputs, once, each with a name of its own."""
    found: dict[str, tuple[Path, str, str]] = {}
    for given in inputs:
        if not given.exists():
            raise InputError(f"{given} does not exist")
        if given.is_dir():
            root, paths = given, list(_walk(given, {skip.resolve()} if skip else set()))
        else:
            root, paths = given.parent, [given] if suffix_of(given) else []
        if not paths:
            raise InputError(f"{given} holds no pictures, arrays or FITS images")
        for path in paths:
            name = path.relative_to(root).as_posix().removesuffix(suffix_of(path))
            found.setdefault(os.path.abspath(path), (path, name, root.resolve().name))

    # Where names collide, add what tells the files apart. Some file systems ignore case.
    rivals = defaultdict(list)
    for entry in found.values():
        rivals[entry[1].casefold()].append(entry)
    taken, sources = set(rivals), []
    for path, name, root_name in found.values():
        same = rivals[name.casefold()]
        if len(same) > 1 or name.casefold().startswith(f"{REPORT}/"):
            if len({other[2] for other in same}) > 1 or len(same) == 1:
                name = f"{root_name or '_'}/{name}"
            if sum(other[2] == root_name for other in same) > 1:
                name += suffix_of(path).replace(".", "_")
            while name.casefold() in taken or name.casefold().startswith(f"{REPORT}/"):
                name = f"_{name}" if name.casefold().startswith(f"{REPORT}/") else f"{name}_"
            taken.add(name.casefold())
        sources.append(Source((path,), (name,)))
    return sources


def group_bands(sources: list[Source], bands: Sequence[str]) -> list[Source]:
    """Joins FITS files whose names differ only in a word that is one of `bands`."""
    if len(bands) < 2:
        return sources
    word = re.compile(rf"(?<![^\W_])({'|'.join(map(re.escape, bands))})(?![^\W_])")
    families: dict[tuple[str, str], dict[str, Source]] = defaultdict(dict)
    for source in sources:
        if suffix_of(source.paths[0]).lower() in fits.SUFFIXES:
            for match in word.finditer(source.name):
                family = source.name[: match.start()], source.name[match.end() :]
                families[family][match[0]] = source
    joined: dict[Source, Source | None] = {}
    for members in families.values():
        files = [members[band] for band in bands if band in members]
        if len(files) == len(bands) and not any(file in joined for file in files):
            joined |= dict.fromkeys(files)
            joined[files[0]] = Source(
                tuple(f.paths[0] for f in files), tuple(f.name for f in files)
            )
    return [kept for source in sources if (kept := joined.get(source, source))]


def _is_photo(path: Path) -> bool:
    """Whether a TIFF holds one picture rather than measurements."""
    with tifffile.TiffFile(path) as tiff:
        series, page = tiff.series[0], tiff.pages.first
        alpha = series.shape[-1] == 2 and any(page.extrasamples)
        colour = alpha or page.photometric > tifffile.PHOTOMETRIC.MINISBLACK
        return series.dtype.kind in "bu" and (series.axes == "YX" or (colour and series.ndim == 3))


def open_source(source: Source, options: ReadOptions) -> Stack:
    path = source.paths[0]
    suffix = suffix_of(path).lower()
    stack: Stack
    with reading(path):
        if suffix in fits.SUFFIXES:
            stack = fits.Fits(source.paths, options)
        elif suffix in pictures.SUFFIXES:
            if options.pictures is False:
                raise InputError(f"{path} is a picture, but the model takes physical units")
            stack = pictures.Picture(path, options)
        elif suffix in arrays.TIFF_SUFFIXES and options.pictures is not False and _is_photo(path):
            stack = pictures.Picture(path, options)
        else:
            stack = arrays.Array(path, options)
    if options.channels not in (None, stack.shape[0]):
        hint = "; give a cube, or a file for every band" if suffix in fits.SUFFIXES else ""
        raise InputError(
            f"{path} has {stack.shape[0]} bands, but the model takes {options.channels}{hint}"
        )
    return stack
