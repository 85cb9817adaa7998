"""Results whose record has version 1. Their digests hold a plan that only the record remembers."""

from collections.abc import Iterator
from typing import Any

from sddm_fast.io.fits import Fits
from sddm_fast.io.images import file_digest
from sddm_fast.jobs.identity import without_defaults
from sddm_fast.jobs.job import Job
from sddm_fast.jobs.translator import Entry, Translator
from sddm_fast.models.formats.first_fingerprint import first_fingerprint
from sddm_fast.models.loading import SHIPPED_MODELS


def migrated(
    record: dict[str, Any], job: Job, translator: Translator, today: dict[str, Any]
) -> dict[str, Any]:
    """The record as version 2 would have it. `today` is this run's identity."""
    settings = without_defaults(record["settings"])
    networks = {"model": translator.model, "extractor": translator.settings.extractor}
    for name, network in networks.items():
        if name in settings and settings[name] == first_fingerprint(network):
            settings[name] = today[name]
    retrained = settings.get("model") != today["model"] and job.model in SHIPPED_MODELS
    if retrained := retrained and record.get("model") == job.model:
        settings["model"] = today["model"]
    settings |= {name: today[name] for name in ["bands"] if name in today}  # it only joined files
    earlier = {"plans": record.get("plans", []), "retrained": retrained}
    return {"settings": settings, "results": record["results"], "earlier": earlier}


class Earlier:
    def __init__(self, stored: dict[str, Any], job: Job, block: float | None) -> None:
        """`block` is a survey model's side of a block; a picture's followed its size."""
        self.plans, self.retrained = stored["plans"], stored["retrained"]
        self.job, self.block = job, block

    def _outlines(self, entry: Entry) -> Iterator[dict[str, Any]]:
        """The plans that it may have had. The record lists those of 16 shapes."""
        exact = [plan for plan in self.plans if tuple(plan["shape"]) == entry.stack.shape]
        block = self.block or max(min(entry.kind.padded) / 16, 4)
        usual = [max(round(side / block), 1) for side in entry.kind.padded]
        seen = []
        for plan in exact or self.plans:
            for grid in [plan["grid"]] if exact else [usual, plan["grid"]]:
                outline = {k: v for k, v in plan.items() if k != "shape"} | {"grid": grid}
                if outline not in seen:
                    seen.append(outline)
                    yield outline

    def made_from(self, entry: Entry, digest: str) -> bool:
        stack = entry.stack
        if stack.count > 1 and (isinstance(stack, Fits) or getattr(stack, "series", ())[1:]):
            return False  # only the first chip or page was read then
        salts = ((self.job.key, self.job.layout, outline) for outline in self._outlines(entry))
        return any(file_digest(entry.source.paths, salt) == digest for salt in salts)

    def differs(self, entry: Entry) -> bool:
        """Whether today's defaults would make another kind of result."""
        today = {"grid": [1, 1]} | entry.outline
        return self.retrained or today not in self._outlines(entry)
