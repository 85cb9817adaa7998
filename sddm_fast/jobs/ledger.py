"""What an output folder holds and what made it, so that a repeated command does only the rest.

A result is finished when its file exists. The record says, ahead of time, which settings and which
input each file comes from. A stack is saved a batch at a time, as parts, and joined at the end.
"""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sddm_fast.errors import InputError
from sddm_fast.io.atomic import check_version, read_json, replacing, write_json
from sddm_fast.io.find import RECORD, REPORT, Source
from sddm_fast.io.images import Stack, file_digest
from sddm_fast.jobs.job import Job

VERSION = 1
_VERSION_KEY = "sddm_fast_record"


@dataclass(slots=True)
class Entry:
    source: Source
    stack: Stack
    digest: str
    missing: list[range]  # of the stack's images

    def paths(self, folder: Path) -> list[Path]:
        return [folder / name for name in self.source.result_names(self.stack)]


class Ledger:
    def __init__(self, job: Job, settings: dict[str, Any]) -> None:
        """`settings` is everything but the input that a result depends on."""
        self.job, self.settings = job, json.loads(json.dumps(settings))
        self.path, self.parts = job.out / REPORT / RECORD, job.out / REPORT / "parts"
        self.results: dict[str, str] = {}

    def open(self) -> None:
        if not self.path.exists():
            return
        record = read_json(self.path)
        check_version(self.path, record.get(_VERSION_KEY), VERSION)
        self.results = {k: v for k, v in record["results"].items() if (self.job.out / k).exists()}
        changed = [
            k
            for k in self.settings | record["settings"]
            if self.settings.get(k) != record["settings"].get(k)
        ]
        if changed and (self.results or any(self.parts.glob("*/*.npy"))):
            raise InputError(
                f"{self.job.out} holds results made with another {', '.join(changed)}: "
                "use another --out"
            )

    def enter(self, entry: Entry) -> None:
        """Claims the entry's result files, and finds which of its images are missing."""
        paths = [path for folder in self.job.folders for path in entry.paths(folder)]
        for path in paths:
            name = path.relative_to(self.job.out).as_posix()
            if path.exists() and self.results.get(name) != entry.digest:
                raise InputError(
                    f"{path} exists, and was not made from {entry.source.paths[0]} as it is now, "
                    "with these steps: move it away, or use another --out"
                )
            self.results[name] = entry.digest
        if self.is_finished(entry):
            return
        done = 0
        for span, _ in [*self._parts_of(entry), (range(entry.stack.count, 0), None)]:
            if span.start > done:
                entry.missing.append(range(done, span.start))
            done = span.stop

    def is_finished(self, entry: Entry) -> bool:
        return all(path.exists() for folder in self.job.folders for path in entry.paths(folder))

    def save(self, **facts: Any) -> None:
        write_json(
            self.path,
            {_VERSION_KEY: VERSION, "settings": self.settings, **facts, "results": self.results},
        )

    def _folder_of(self, entry: Entry) -> Path:
        return self.parts / file_digest([], (entry.source.name, entry.digest))

    def _parts_of(self, entry: Entry) -> list[tuple[range, Path]]:
        paths = sorted(self._folder_of(entry).glob("[0-9]*.npy")) if entry.stack.count > 1 else []
        return [(range(*map(int, path.stem.split("-"))), path) for path in paths]

    def store(
        self, entry: Entry, span: range, results: np.ndarray, scale: int, gain: float
    ) -> None:
        """`results` is (version, image, band, row, column)."""
        if len(span) < entry.stack.count:
            with replacing(
                self._folder_of(entry) / f"{span.start:012d}-{span.stop:012d}.npy"
            ) as path:
                np.save(path, results)
            return
        for folder, images in zip(self.job.folders, results, strict=True):
            entry.stack.write(entry.paths(folder), images, gain)

    def join(self, entry: Entry, scale: int, gain: float) -> None:
        """Writes a stack whose parts are all there."""
        parts = self._parts_of(entry)
        if sum(len(span) for span, _ in parts) != entry.stack.count:
            return

        def images(version: int) -> Iterator[np.ndarray]:
            for _, path in parts:
                yield from np.load(path, mmap_mode="r")[version]

        for version, folder in enumerate(self.job.folders):
            entry.stack.write(entry.paths(folder), images(version), gain)
        shutil.rmtree(self._folder_of(entry))
        if not any(self.parts.iterdir()):
            self.parts.rmdir()
