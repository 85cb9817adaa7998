"""Calling the network: its precision, its CUDA graph, and its tiles on a large field."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from sddm_fast.errors import InputError
from sddm_fast.models.model import Model, Network
from sddm_fast.models.unet import UNet

_GRAPHS_KEPT = 2  # a full batch and the last, shorter one


def default_precision(model: Model, device: torch.device) -> str:
    # bfloat16's three digits are enough for a photo, but not for photometry.
    fast = device.type == "cuda" and model.config.pictures and isinstance(model.network, UNet)
    return "bfloat16" if fast and torch.cuda.is_bf16_supported(False) else "float32"


def default_tile(model: Model) -> int:
    return max(512, 2 * model.config.size) if model.config.pictures else max(256, model.config.size)


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """cuDNN rounds float32 convolutions to 10 bits unless told not to."""
    if device.type != "cuda":
        yield
        return
    conv = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    try:
        yield
    finally:
        conv.fp32_precision = before


class Graph:
    """One network call at one shape, recorded for replay."""

    def __init__(self, call: Network, x: Tensor, t: Tensor) -> None:
        self.x, self.t, self.graph = x.clone(), t.clone(), torch.cuda.CUDAGraph()
        with torch.cuda.device(x.device):
            # Compiling and workspace allocation cannot be recorded, so they happen first.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                call(self.x, self.t)
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.output = call(self.x, self.t)

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        self.x.copy_(x)
        self.t.copy_(t)
        self.graph.replay()
        return self.output.clone()


class Runner:
    def __init__(self, model: Model, precision: str, tile: int) -> None:
        self.model, self.precision, self.tile = model, precision, tile
        self.graphed = isinstance(model.network, UNet) and model.backend != "reference"
        # A graph holds the weights' addresses: it sees updates in place, but not replacements.
        self.addresses = tuple(parameter.data_ptr() for parameter in model.parameters())

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        """Tiles overlap and are blended at every step: they share one state, and leave no seam."""
        if max(x.shape[2:]) <= self.tile:
            return self._replay(x, t)
        total = None
        for rows, row_weights in self._spans(x.shape[2], x.device):
            for columns, column_weights in self._spans(x.shape[3], x.device):
                output = self._replay(x[..., rows, columns], t)
                total = (
                    output.new_zeros((*output.shape[:2], *x.shape[2:])) if total is None else total
                )
                total[..., rows, columns] += output * (row_weights[:, None] * column_weights)
        assert total is not None
        return total

    def _spans(self, size: int, device: torch.device) -> list[tuple[slice, Tensor]]:
        """Windows along one axis, with weights that fade towards their edges and sum to one."""
        network = self.model.network
        multiple = network.config.multiple if isinstance(network, UNet) else 1
        length = min(max(self.tile // multiple, 1) * multiple, size)
        overlap = self.tile // 4
        stride = max((length - overlap) // multiple, 1) * multiple
        windows = [
            slice(at, at + length) for at in [*range(0, size - length, stride), size - length]
        ]
        index = torch.arange(length, device=device) + 0.5
        fade = (index.minimum(length - index) / overlap).clamp(max=1) ** 3
        cover = torch.zeros(size, device=device)
        for window in windows:
            cover[window] += fade
        return [(window, fade / cover[window]) for window in windows]

    def _replay(self, x: Tensor, t: Tensor) -> Tensor:
        if not (self.graphed and x.is_cuda):
            return self._call(x, t)
        graphs, key = self.model.graphs, (x.shape, self.precision, self.addresses)
        if key not in graphs:
            while len(graphs) >= _GRAPHS_KEPT:
                del graphs[next(iter(graphs))]
            graphs[key] = Graph(self._call, x, t)
        return graphs[key](x, t)

    def _call(self, x: Tensor, t: Tensor) -> Tensor:
        if self.precision == "float32":
            output = self.model(x, t)
        else:
            with torch.autocast(x.device.type, getattr(torch, self.precision), cache_enabled=False):
                output = self.model(x, t)
        output = getattr(output, "sample", output)  # diffusers wraps it
        channels = self.model.config.channels
        if output.shape not in [
            (len(x), count, *x.shape[2:]) for count in (channels, 2 * channels)
        ]:
            raise InputError(f"the model turned {tuple(x.shape)} into {tuple(output.shape)}")
        return output.float()
