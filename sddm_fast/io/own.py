"""Tells what sddm_fast wrote from what is the user's."""

import itertools
import os
import re
from pathlib import Path

REPORT = "report"
RECORD = "run.json"
FIGURE_MARK = {"Software": "sddm_fast_figure"}  # PNG text
_HEAD = 2048  # our marks stand within so many bytes of a file's start


def _starts_with_mark(path: Path, mark: str) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return mark.encode() in file.read(_HEAD)
    except OSError:
        return False


def is_our_folder(folder: Path) -> bool:
    """Whether it holds results or a training run."""
    return _starts_with_mark(folder / REPORT / RECORD, '"sddm_fast_record"') or _starts_with_mark(
        folder / "config.json", '"sddm_fast_model"'
    )


def is_our_report(path: Path) -> bool:
    """Whether it is a figure, or saved statistics."""
    mark = {".png": FIGURE_MARK["Software"], ".npz": "sddm_fast_statistics"}.get(path.suffix)
    return mark is not None and _starts_with_mark(path, mark)


def own_path(path: Path) -> Path:
    """Where a report may go: `path`, or name-2.ext and so on if a file of the user's is there."""
    spares = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(
        place
        for place in itertools.chain([path], spares)
        if not os.path.lexists(place) or _starts_with_mark(place, "sddm_fast_")
    )


def shareable(name: str | Path) -> str:
    """A hub id as it is, and a path's last part, which gives away no home folder."""
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)) and not os.path.exists(name):
        return str(name)
    path = Path(os.path.abspath(os.path.expanduser(name)))
    return "~" if path == Path.home() else path.name
