"""What an output folder holds and what made it, so that a repeated command does only the rest.

A result is finished when its file exists. The record says, ahead of time, which settings and which
input each file comes from.
"""

import os
import shutil
from typing import Any

from sddm_fast.errors import InputError
from sddm_fast.io.atomic import write_json
from sddm_fast.io.own import RECORD, REPORT
from sddm_fast.io.record import VERSION, VERSION_KEY, read_stored
from sddm_fast.jobs.earlier import Earlier, migrated
from sddm_fast.jobs.identity import Digests, run_identity
from sddm_fast.jobs.results import Results
from sddm_fast.jobs.translator import Entry


class Ledger:
    def __init__(self, results: Results) -> None:
        self.results, self.job, self.out = results, results.job, results.job.out
        self.settings, self.path = run_identity(results.translator), self.out / REPORT / RECORD
        self.record: dict[str, Any] = {"results": {}}
        if (stored := read_stored(self.out)) is not None:
            self._take_over(stored)
        elif os.path.lexists(self.path):
            raise InputError(f"{self.path} is not sddm_fast's: use another --out")
        self.made: dict[str, str] = self.record["results"]  # a result's name → its digest
        self.digests = Digests(self.record.get("files", {}))
        self.claimed: set[str] = set()
        self.outdated = False
        config = results.translator.model.config
        block = None if config.pictures else max(config.size / 16, 4)
        earlier = self.record.get("earlier")
        self.earlier = Earlier(earlier, self.job, block) if earlier else None

    def _take_over(self, stored: dict[str, Any]) -> None:
        parts = any(self.results.parts.glob("*/*.npy"))
        if not (parts or any(os.path.exists(self.out / name) for name in stored["results"])):
            return
        if stored[VERSION_KEY] == 1:
            stored = migrated(stored, self.job, self.results.translator, self.settings)
        theirs = stored["settings"]
        if changed := [k for k in self.settings | theirs if self.settings.get(k) != theirs.get(k)]:
            raise InputError(
                f"{self.out} holds results made with another {', '.join(changed)}: "
                "use another --out"
            )
        self.record = stored

    def enter(self, entry: Entry) -> None:
        """Claims the entry's result files, and finds which of its images are missing."""
        entry.digest = self.digests.of(entry, self.job.key, self.job.layout)
        self._follow_renaming(entry)
        before = self.made.get(self.results.names(entry)[0], entry.digest)
        if self._fits(entry, before):
            self.outdated |= "-" in before and before != entry.digest
            entry.digest = before
        self.outdated |= bool(self.earlier and self.earlier.differs(entry))
        names = self.results.names(entry)
        for name in names:
            path = self.out / name
            if name.casefold() in self.claimed:
                raise InputError(f"another input's result is {path} too: rename one of them")
            if (path.is_symlink() or path.exists()) and self.made.get(name) != entry.digest:
                raise InputError(
                    f"{path} exists, and was not made from {entry.source.paths[0]} as it is now: "
                    "move it away, or use another --out"
                )
        if before != entry.digest:  # parts of what the input used to be
            shutil.rmtree(self.results.parts_folder(entry, before), ignore_errors=True)
        self.claimed.update(name.casefold() for name in names)
        self.made |= dict.fromkeys(names, entry.digest)
        entry.missing = self.results.missing(entry)

    def _fits(self, entry: Entry, digest: str) -> bool:
        """Whether a digest is of this entry's files, whatever its plan."""
        if "-" in digest:
            return digest.partition("-")[0] == entry.digest.partition("-")[0]
        return bool(self.earlier and self.earlier.made_from(entry, digest))

    def _follow_renaming(self, entry: Entry) -> None:
        """Once a.png has come to lie beside a.jpg, the result of a.jpg moves to a_jpg.png."""
        if entry.source.plain in ((), entry.source.names):
            return
        names = self.results.names(entry, plain=True), self.results.names(entry)
        for old, new in zip(*names, strict=True):
            source, target = self.out / old, self.out / new
            ours = old in self.made and source.is_file() and self._fits(entry, self.made[old])
            if ours and not os.path.lexists(target):
                self.made[new] = self.made[old]
                self.save()  # first, so that a kill leaves no file that the record lacks
                target.parent.mkdir(parents=True, exist_ok=True)
                source.rename(target)
                del self.made[old]

    def save(self, **facts: Any) -> None:
        kept = {k: v for k, v in self.record.items() if k not in (VERSION_KEY, "settings")}
        self.record = {VERSION_KEY: VERSION, "settings": self.settings, **kept, **facts}
        self.record["files"] = self.digests.kept
        self.record["results"] = self.record.pop("results")  # the long list last
        write_json(self.path, self.record)
