"""Writing that a kill, a full disk or a second run cannot leave half done."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from sddm_fast.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path that becomes `path` if the block succeeds.

    It has the same name, in a hidden folder: libraries pick the format from the name.
    """
    folder = path.parent / f".sddm-partial-{uuid.uuid4().hex}"
    try:
        folder.mkdir(parents=True)
        try:
            yield folder / path.name
        except (OSError, RuntimeError):
            # NumPy and HDF5 tell that a write stopped short, and not why. Writing more tells.
            with open(folder / path.name, "ab") as file:
                file.write(bytes(2**16))
            raise
        with open(folder / path.name, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(folder / path.name, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Holds a folder against other runs, and clears what a killed one left in it."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"another run is writing to {folder}: wait, or use another --out"
        ) from None
    try:
        for leftover in list(folder.rglob(".sddm-partial-*")):
            shutil.rmtree(leftover, ignore_errors=True)
        yield
    finally:
        lock.release()


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def check_version(path: Path, found: Any, known: int) -> None:
    if found != known:
        raise InputError(
            f"{path} has format version {found}, and this sddm_fast reads {known}: upgrade it"
        )
