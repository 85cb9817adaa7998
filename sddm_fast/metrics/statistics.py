"""Saved features of real pictures."""

from pathlib import Path

import numpy as np

from sddm_fast.io.atomic import check_version, replacing
from sddm_fast.io.images import reading

VERSION = 1
_KEY = "sddm_fast_statistics"


def read_statistics(path: Path) -> dict[str, np.ndarray]:
    """Our saved features, or pytorch-fid's mu and sigma; nothing if the path holds images."""
    if path.suffix.lower() != ".npz" or not path.is_file():
        return {}
    with reading(path), np.load(path) as file:
        if _KEY in file:
            check_version(path, int(file[_KEY]), VERSION)
        return dict(file) if _KEY in file or {"mu", "sigma"} <= set(file) else {}


def save_statistics(path: Path, saved: dict[str, np.ndarray]) -> None:
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, **{_KEY: VERSION} | saved)  # type: ignore[arg-type]
