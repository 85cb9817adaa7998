"""Each picture's scores against its source and its truth."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from sddm_fast.errors import InputError
from sddm_fast.io.resizing import resize
from sddm_fast.metrics.faithfulness import compare
from sddm_fast.metrics.results import Results
from sddm_fast.metrics.score import Row, mean_row

_MOST_THREADS, _QUEUED = 8, 64


def picture_rows(results: Results, source: Path | None, truth: Path | None) -> Iterator[Row | None]:
    partners = results.partners(source, truth)
    for role, stacks in partners.items():
        sides = ((results.stacks[name][0].shape[1:], s.shape[1:]) for name, s in stacks.items())
        if count := sum(abs(np.subtract(*pair)).max() > 1 for pair in sides):
            hint = "" if results.record else ": if they were cropped, pass --crop"
            results.notes.append(f"{count} {role}s are stretched to their outputs' shape{hint}")

    def row(name: str, index: int) -> Row:
        draws, images, found = results.draws(name, index), {}, Row()
        for role, stacks in partners.items():
            image = stacks[name].read(index)
            same = image.shape == draws[0].shape
            images[role] = image = image if same else resize(image, draws[0].shape[1:])
            scores = mean_row([compare(draw, image) for draw in draws])
            found |= {k if role == "source" else f"{k}_target": v for k, v in scores.items()}
        if len(images) == 2:
            found |= {f"bicubic_{k}_target": v for k, v in compare(*images.values()).items()}
        if not np.isfinite(list(found.values())).all():
            raise InputError(f"{results.stacks[name][0].label(index)} or its partner holds NaN")
        return found

    # Threads help where files are decoded; a stack's images are cheap, and may be loaded whole.
    single = len(results.stacks) == len(results.first)
    images = results.images(partners) if partners else iter(())
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS) if single else 1) as pool:
        while some := list(islice(images, _QUEUED)):
            yield from pool.map(partial(results.or_named, row), some)
