"""One process's share of a job. Other threads read and write while this one computes."""

import errno
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import groupby

import numpy as np

from sddm_fast.errors import InputError
from sddm_fast.io.find import Source
from sddm_fast.jobs.batches import Batch, loaded
from sddm_fast.jobs.results import Results, versions
from sddm_fast.jobs.translator import Item
from sddm_fast.sampling.trace import Trace

_EXAMPLES, _EXAMPLE_SIDE = 16, 128
# Faults of one name. A full or read-only disk stops the run.
_OF_ONE_NAME = (errno.ENAMETOOLONG, errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ELOOP)


@contextmanager
def costing_only(source: Source, failures: list[str]) -> Iterator[None]:
    """A fault of this source becomes a line in `failures` that names it."""
    try:
        yield
    except InputError as error:
        named = any(str(path) in str(error) for path in source.paths)
        failures.append(str(error) if named else f"{source.paths[0]}: {error}")
    except OSError as error:
        if error.errno not in _OF_ONE_NAME:
            raise
        failures.append(f"{source.paths[0]}: its result cannot be written: {error.strerror}")


def _middle(image: np.ndarray, shares: np.ndarray) -> np.ndarray:
    rows, columns = (
        slice(round(side * (1 - share) / 2), round(side * (1 + share) / 2))
        for side, share in zip(image.shape[1:], shares, strict=True)
    )
    return image[:, rows, columns].copy()


class Worker:
    def __init__(self, results: Results) -> None:
        self.results, self.translator = results, results.translator
        self.trace = Trace()
        self.failures: list[str] = []
        self.translated = 0
        self.examples: list[tuple[int, np.ndarray, np.ndarray]] = []  # index, source and result

    def run(self, batches: Iterable[Batch], advance: Callable[[float], None]) -> None:
        trace = self.trace if self.results.job.trace else None
        with ThreadPoolExecutor(1) as writer, closing(loaded(self.translator, batches)) as reader:
            writing: Future | None = None
            for items in reader:
                self.translator.translate(items, advance, trace=trace)
                if writing:
                    writing.result()
                writing = writer.submit(self._write, items)
            if writing:
                writing.result()

    def _write(self, items: list[Item]) -> None:
        self.failures += [str(item.error) for item in items if item.error]
        sound = [item for item in items if not item.error]
        # Neighbours in a stack keep the difference between their index and their place here.
        runs = groupby(enumerate(sound), lambda at: (id(at[1].entry), at[1].index - at[0]))
        for _, run in runs:
            neighbours = [item for _, item in run]
            with costing_only(neighbours[0].entry.source, self.failures):
                self.results.store(neighbours)
                self.translated += len(neighbours)
        for item in sound[: _EXAMPLES - len(self.examples)]:
            assert item.image is not None
            # A whole field would show nothing in a thumbnail.
            most = np.inf if item.entry.stack.pictures else _EXAMPLE_SIDE
            shares = np.minimum(most / np.array(item.image.shape[1:]), 1)
            pair = (_middle(image, shares) for image in (item.image, versions(item)[0]))
            self.examples.append((item.index, next(pair), next(pair)))
