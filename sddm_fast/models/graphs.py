"""CUDA graphs of a network's call, for the shapes that repeat."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

Call = Callable[[Tensor, Tensor], Tensor]

_KEPT = 2  # a full batch and the last, shorter one
_SHAPES_REMEMBERED = 256
_LONG_RUN = 100  # calls at one shape that repay a recording by themselves, as a field's tiles do
_recording = threading.Lock()  # CUDA allows a process one at a time


def record(work: Callable[[], Tensor], device: torch.device) -> tuple[Callable[[], None], Tensor]:
    """What repeats the work on the same memory, and the tensor that it writes to."""
    graph = torch.cuda.CUDAGraph()
    with _recording, torch.cuda.device(device):
        # Compiling and workspace allocation cannot be recorded, so they happen first.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            output = work()
    return graph.replay, output


class Graph:
    @torch.inference_mode(False)  # or its tensors could not be written outside that mode
    @torch.no_grad()
    def __init__(self, call: Call, x: Tensor, t: Tensor) -> None:
        self.x, self.t = x.clone(), t.clone()
        self.replay, self.output = record(lambda: call(self.x, self.t), x.device)

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        self.x.copy_(x.detach())
        self.t.copy_(t)
        self.replay()
        return self.output.clone()


class Graphs:
    """One network's. A recording costs several calls, so a shape's first run goes without."""

    def __init__(self) -> None:
        self.kept: OrderedDict[tuple, Graph] = OrderedDict()
        self._first_run: OrderedDict[tuple, Counter] = OrderedDict()
        self._lock = threading.Lock()

    def call(self, eager: Call, run: Counter, x: Tensor, t: Tensor) -> Tensor:
        """`run` counts the calls of one translation."""
        # A graph's tensors are safe to share only among calls that queue on one stream.
        stream = torch.cuda.current_stream(x.device) if x.is_cuda else None
        key = (x.shape, x.dtype, t.shape, t.dtype, stream)
        run[key] += 1
        with self._lock:
            repeats = self._first_run.setdefault(key, run) is not run or run[key] > _LONG_RUN
            if len(self._first_run) > _SHAPES_REMEMBERED:
                self._first_run.popitem(last=False)
            if repeats and key not in self.kept:
                if len(self.kept) == _KEPT:
                    # It must earn its place again, or three shapes in turn would record for ever.
                    oldest = self.kept.popitem(last=False)[0]
                    self._first_run[oldest], run[oldest] = run, 0
                self.kept[key] = Graph(eager, x, t)
            if key in self.kept:
                self.kept.move_to_end(key)
                return self.kept[key](x, t)
        return eager(x, t)
