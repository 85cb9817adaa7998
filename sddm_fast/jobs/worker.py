"""Reads, translates and writes batches. One thread does the files while this one computes."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from sddm_fast.errors import InputError
from sddm_fast.io.images import Stack
from sddm_fast.io.normalise import Stretch, fill_holes
from sddm_fast.jobs.batches import Batch
from sddm_fast.jobs.job import Job
from sddm_fast.jobs.ledger import Ledger
from sddm_fast.models.model import Model
from sddm_fast.sampling.trace import Trace
from sddm_fast.sampling.translate import translate


class Loaded(NamedTuple):
    batch: Batch
    images: list[torch.Tensor]  # in the model's range
    holes: list[np.ndarray]
    keys: list[str]


class Worker:
    def __init__(self, job: Job, model: Model, settings: dict[str, Any], ledger: Ledger) -> None:
        self.job, self.model, self.settings, self.ledger = job, model, settings, ledger
        self.scale: int = settings.get("scale") or model.config.scale
        self.trace = Trace()
        self.failures: list[str] = []
        self.translated = 0

    def gain(self, stack: Stack) -> float:
        """The results' units over the source's. Only a paired model can change them."""
        c = self.model.config
        if not (
            c.condition_channels and isinstance(c.source, Stretch) and isinstance(c.target, Stretch)
        ):
            return 1.0
        ratio = float(np.median(c.target.softening) / np.median(c.source.softening))
        return ratio * (self.scale**2 if stack.per_pixel else 1)

    def run(self, batches: Iterable[Batch], advance: Callable[[float], None]) -> None:
        with ThreadPoolExecutor(1) as files:
            loading: Future | None = None
            writing: Future | None = None
            for batch in chain(batches, [[]]):
                current, loading = loading, files.submit(self._load, batch)
                if current is None or not (loaded := current.result()).images:
                    continue
                results = self._translate(loaded, advance)
                if writing:
                    writing.result()
                writing = files.submit(self._write, loaded.batch, results)
            if writing:
                writing.result()

    def _load(self, batch: Batch) -> Loaded:
        loaded = Loaded([], [], [], [])
        for entry, span in batch:
            try:
                images, holes = zip(
                    *(self._read(entry.stack, index) for index in span), strict=True
                )
            except InputError as error:
                self.failures.append(str(error))
                continue
            loaded.batch.append((entry, span))
            loaded.images.extend(images)
            loaded.holes.extend(holes)
            name = entry.source.name
            loaded.keys.extend(f"{name}[{i}]" if entry.stack.count > 1 else name for i in span)
        return loaded

    def _read(self, stack: Stack, index: int) -> tuple[torch.Tensor, np.ndarray]:
        config = self.model.config
        image, holes = fill_holes(stack.read(index))
        # A surface brightness stays the same in finer pixels; a flux is shared among them.
        encoded = self.model.encode(torch.from_numpy(image), self.scale if stack.per_pixel else 1)
        if not self.job.any_range:
            config.source.check(stack.label(index), config.source.decode(encoded).numpy())
        return encoded, holes

    def _translate(self, loaded: Loaded, advance: Callable[[float], None]) -> np.ndarray:
        job, images = self.job, torch.stack(loaded.images)
        draws = [
            translate(
                self.model,
                images,
                seed=job.seed,
                keys=loaded.keys,
                draw=draw,
                trace=self.trace if job.trace else None,
                on_step=lambda share: advance(share * len(images) / job.samples),
                **self.settings,
            )
            for draw in range(job.samples)
        ]
        results = self.model.decode(torch.stack(draws)).numpy()
        if not np.isfinite(results).all():
            raise InputError(
                "the model's output overflows in physical units: it is not trained enough"
            )
        if job.samples > 1:
            results = np.stack([results.mean(0), results.std(0, ddof=1), *results])
        holes = np.stack(loaded.holes)
        if holes.any():
            if holes.shape[1] != results.shape[2]:
                holes = holes.max(1, keepdims=True)
            np.copyto(results, np.nan, where=holes.repeat(self.scale, 2).repeat(self.scale, 3))
        return results

    def _write(self, batch: Batch, results: np.ndarray) -> None:
        for entry, span in batch:
            self.ledger.store(
                entry, span, results[:, : len(span)], self.scale, self.gain(entry.stack)
            )
            results = results[:, len(span) :]
            self.translated += len(span)
