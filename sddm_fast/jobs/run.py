"""A job from start to end."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sddm_fast import __version__
from sddm_fast.errors import InputError
from sddm_fast.io.atomic import owning, write_json
from sddm_fast.io.find import REPORT, Source, find_sources, group_bands, open_source
from sddm_fast.io.images import ReadOptions
from sddm_fast.io.sheets import save_sheet
from sddm_fast.io.terminal import progress_bar, say
from sddm_fast.jobs.batches import make_batches, pixel_budget
from sddm_fast.jobs.job import Job
from sddm_fast.jobs.ledger import Entry, Ledger, file_digest
from sddm_fast.jobs.worker import Worker
from sddm_fast.models.loading import find_device, load_model
from sddm_fast.models.model import Model
from sddm_fast.ops import backends, selfcheck
from sddm_fast.processes import Processes
from sddm_fast.sampling.energies import as_extractor
from sddm_fast.sampling.network import default_precision
from sddm_fast.sampling.settings import make_settings
from sddm_fast.sampling.translate import plan_for

_SHEET_IMAGES = 16


@dataclass
class Work:
    entries: list[Entry] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    calls: int = 0  # network calls an image, at most
    pixel_budget: int = 0


def _find(job: Job) -> list[Source]:
    """The checks that need no model."""
    sources = find_sources(job.inputs, skip=job.out)
    out, inputs = job.out.resolve(), {source.paths[0].resolve() for source in sources}
    for source in sources:
        for name in (f"{source.name}.png", Path(source.name).with_name(source.paths[0].name)):
            if (out / name).resolve() in inputs:
                raise InputError(
                    f"a result would overwrite the input {job.out / name}: use another --out"
                )
    if out in (given.resolve() for given in job.inputs):
        raise InputError(
            f"{job.out} is an input folder, so results would become inputs: use another --out"
        )
    return sources


def _load(job: Job, processes: Processes) -> tuple[Model, dict[str, Any], str]:
    device = find_device(job.device)
    if device.type == "cuda" and processes.count > 1:
        device = find_device(f"cuda:{processes.local_rank}")
    backend = backends.choose(job.backend, device, torch.float32)
    if device.type == "cuda" and (problems := selfcheck.mismatches(backend, device)):
        raise InputError(
            f"backend {backend} is wrong on this GPU ({'; '.join(problems)}): "
            "pass another --backend"
        )
    model, settings = load_model(job.model, device, job.backend, **job.hints), dict(job.settings)
    if "extractor" in settings:
        settings["extractor"] = as_extractor(settings["extractor"], device, job.backend)
    if not model.config.pictures and (job.size or job.crop):
        raise InputError("--size and --crop are for pictures: physical data keeps its pixel scale")
    return model, settings, backend


def _identity(job: Job, model: Model, settings: dict[str, Any]) -> dict[str, Any]:
    described = {k: v for k, v in asdict(make_settings(**job.settings)).items() if v is not None}
    if "extractor" in settings:
        described["extractor"] = settings["extractor"].fingerprint()
    if "filters" in settings:
        described["filters"] = file_digest([Path(settings["filters"])])
    described.setdefault("precision", default_precision(model, model.device or torch.device("cpu")))
    run = {"seed": job.seed, "samples": job.samples, "size": job.size, "crop": job.crop}
    return {"model": model.fingerprint(), **described, **run}


def _plan(
    job: Job, sources: list[Source], worker: Worker, options: ReadOptions, facts: dict[str, Any]
) -> Work:
    model, ledger, work = worker.model, worker.ledger, Work(pixel_budget=pixel_budget(worker.model))
    settings = make_settings(**worker.settings)
    ledger.open()
    plans = {}
    for source in group_bands(sources, job.bands or model.config.bands):
        try:
            stack = open_source(source, options)
            if stack.shape not in plans:
                plans[stack.shape] = plan_for(model, settings, stack.shape[1:]).outline()
            # With the outline in it, a change of defaults cannot mix two kinds of result.
            digest = file_digest(source.paths, (job.key, job.layout, plans[stack.shape]))
            entry = Entry(source, stack, digest, [])
        except InputError as error:
            named = any(str(path) in str(error) for path in source.paths)
            work.failures.append(str(error) if named else f"{source.paths[0]}: {error}")
            continue
        ledger.enter(entry)
        work.entries.append(entry)
    work.calls = max((len(plan["timesteps"]) for plan in plans.values()), default=0)
    if work.entries:
        facts["plans"] = [
            {"shape": shape, **plan} for shape, plan in islice(plans.items(), _SHEET_IMAGES)
        ]
        ledger.save(**facts)
    return work


def _examples(
    job: Job, entries: list[Entry], options: ReadOptions
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Sources, each with its result as it was written."""
    for entry in entries:
        written = Source(tuple(entry.paths(job.folders[0])), entry.source.names)
        try:
            result = open_source(
                written, replace(options, layout=getattr(entry.stack, "layout", None))
            )
        except InputError:
            continue  # not written, or too large to read back for a thumbnail
        for index in range(entry.stack.count):
            yield entry.stack.read(index), result.read(index)


def _save_sheet(
    job: Job, model: Model, entries: list[Entry], labels: tuple[str, str], more: dict[str, Any]
) -> None:
    options = ReadOptions(model.config.channels, model.config.pictures)
    small = [entry for entry in entries if np.prod(entry.stack.shape[1:]) <= 2**20] or entries[:1]
    if pairs := list(islice(_examples(job, small, options), _SHEET_IMAGES)):
        rows = dict(zip(labels, zip(*pairs, strict=True), strict=True)) | more
        save_sheet(job.out / REPORT / "sheet.png", rows, model.config.pictures)


def run_job(
    job: Job,
    labels: tuple[str, str] = ("source", "result"),
    more_rows: dict[str, Any] | None = None,
) -> list[str]:
    """Returns a line for each input that failed. The other arguments are for the contact sheet."""
    make_settings(**job.settings)
    with closing(Processes()) as processes, ExitStack() as held:
        first = processes.rank == 0
        sources = processes.from_first(lambda: _find(job))
        model, settings, backend = _load(job, processes)
        config = model.config
        worker = Worker(job, model, settings, Ledger(job, _identity(job, model, settings)))
        size = max((job.size or config.size) // worker.scale, 1)
        options = ReadOptions(
            config.source_channels, config.pictures, size, job.crop, job.key, job.layout
        )
        facts = {
            "sddm_fast": __version__,
            "model": job.model,
            "backend": backend,
            "device": str(model.device),
        }

        processes.from_first(lambda: held.enter_context(owning(job.out)))
        work = processes.from_first(lambda: _plan(job, sources, worker, options, facts))
        missing = sum(len(span) for entry in work.entries for span in entry.missing)
        if first and work.entries:
            done = sum(entry.stack.count for entry in work.entries) - missing
            say(
                f"{missing} images to translate ({done} done already), "
                f"{work.calls} network calls each, backend {backend} on {model.device}"
            )

        began = time.perf_counter()
        batches = make_batches(work.entries, worker.scale, work.pixel_budget, job.batch_size)
        with progress_bar("translating", missing / processes.count, shown=first) as advance:
            worker.run(islice(batches, processes.rank, None, processes.count), advance)
        outcomes = processes.gather((worker.failures, worker.translated, worker.trace))
        if not first:
            return []

        for entry in work.entries:
            worker.ledger.join(entry, worker.scale, worker.gain(entry.stack))
        _save_sheet(job, model, work.entries, labels, more_rows or {})
        for _, _, trace in outcomes[1:]:
            worker.trace.merge(trace)
        if worker.trace.sums:
            write_json(
                job.out / REPORT / "trace.json",
                {"pni": worker.trace.pni, "steps": worker.trace.steps()},
            )
            worker.trace.plot(job.out / REPORT / "trace.png")
        if translated := sum(count for _, count, _ in outcomes):
            say(
                f"Translated {translated} images in {time.perf_counter() - began:.1f} s. "
                f"See {job.out / REPORT / 'sheet.png'}"
            )
        return work.failures + [line for failures, _, _ in outcomes for line in failures]
