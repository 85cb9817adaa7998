"""Cuts the missing images into batches, and reads them ahead.

The cut does not depend on the number of processes.
"""

import math
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, groupby
from operator import attrgetter

import torch

from sddm_fast.jobs.translator import Entry, Item, Translator

Batch = list[tuple[Entry, range]]
_MOST_READERS = 8


def make_batches(entries: list[Entry], budget: int, batch_size: int | None) -> Iterator[Batch]:
    kind_of = attrgetter("kind")
    for kind, alike in groupby(sorted(entries, key=kind_of), kind_of):
        size = batch_size or max(budget // math.prod(kind.padded), 1)
        batch: Batch = []
        room = size
        for entry in alike:
            for span in entry.missing:
                while span:
                    batch.append((entry, span[:room]))
                    span, room = span[room:], room - len(span[:room])
                    if not room:
                        yield batch
                        batch, room = [], size
        if batch:
            yield batch


def loaded(translator: Translator, batches: Iterable[Batch]) -> Generator[list[Item], None, None]:
    """Files are decoded side by side, a batch ahead of their use."""
    readers = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_READERS))
    try:
        ahead: list[Future] = []
        for batch in chain(batches, [[]]):
            current, ahead = ahead, [readers.submit(translator.load, *part) for part in batch]
            if current:
                yield [item for future in current for item in future.result()]
    finally:
        readers.shutdown(cancel_futures=True)
