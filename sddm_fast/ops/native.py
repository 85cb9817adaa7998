"""The compiled backends: lay tensors out as the kernels expect, allocate, and pass addresses."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sddm_fast.ops.constants import MAX_VECTORS

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def _address(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.data_ptr()
    if isinstance(value, list):
        return [_address(entry) for entry in value]
    return 0 if value is None else value


def plain(x: Tensor | None, dtype: torch.dtype = torch.float32) -> Any:
    """x as a contiguous array of that type; no copy if it is one already."""
    if x is None or (x.dtype is dtype and x.is_contiguous() and not x.is_neg()):
        return x
    return x.to(dtype).resolve_neg().contiguous()


class Native:
    """One target of the extension: an instruction set, or CUDA."""

    def __init__(self, target: Any, device_type: str, takes_half: bool) -> None:
        self.target, self.device_type, self.takes_half = target, device_type, takes_half

    def launch(self, kernel: str, x: Tensor, *fields: Any) -> None:
        """Run on x's device and type. `fields` keeps every tensor alive until the call returns."""
        if x.numel() == 0:
            return
        stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0
        where = (torch.get_num_threads(), x.device.index or 0, stream, _TYPES.get(x.dtype, 0))
        getattr(self.target, kernel)(where, *map(_address, fields))

    def _pixels(self, x: Tensor | None) -> Any:
        return plain(x, x.dtype if x is not None and self.takes_half else torch.float32)

    def block_moments(self, x: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        x = self._pixels(x)
        mean = x.new_empty((*x.shape[:2], rows, columns), dtype=torch.float32)
        std = torch.empty_like(mean)
        self.launch("block_moments", x, (*x.shape, rows, columns), x, mean, std)
        return mean, std

    def project(self, x: Tensor, v: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        dtype, x, v = x.dtype, self._pixels(x), self._pixels(v)
        tangent, normal = x.new_empty(x.shape), x.new_empty(x.shape)
        self.launch("project", x, (*x.shape, rows, columns), x, v, tangent, normal)
        return tangent.to(dtype), normal.to(dtype)

    def restrict(self, x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        dtype, x = x.dtype, self._pixels(x)
        out = x.new_empty(x.shape)
        self.launch("restrict", x, (*x.shape, *mean.shape[2:]), x, plain(mean), plain(std), out)
        return out.to(dtype)

    def min_norm(self, gram: Tensor) -> Tensor:
        dtype, size, gram = gram.dtype, gram.shape[-1], plain(gram, torch.float64)
        weights = gram.new_empty(gram.shape[:-1])
        self.launch("min_norm", gram, weights.numel() // size, size, gram, weights)
        return weights.to(dtype)

    def philox_normal(
        self, keys: Tensor, shape: Sequence[int], timestep: int, stream: int
    ) -> Tensor:
        out = keys.new_empty((len(keys), *shape), dtype=torch.float32)
        self.launch(
            "noise", out, (*out.shape, 1, 1), plain(keys, keys.dtype), timestep, stream, out
        )
        return out

    def step(
        self,
        x: Tensor,
        output: Tensor,
        pulls: list[Tensor],
        mean: Tensor | None,
        std: Tensor | None,
        row: Tensor,
        noise: Tensor | None,
        keys: Tensor | None,
        variance: Tensor | None,
        form: int,
        min_norm: bool,
    ) -> tuple[Tensor, Tensor]:
        dtype, x = x.dtype, self._pixels(x)
        out = x.new_empty(x.shape)
        allocate = x.new_zeros if mean is None else x.new_empty
        statistics = allocate((*x.shape[:2], 4 + len(pulls)), dtype=torch.float32)
        grid = (*x.shape, *((1, 1) if mean is None else mean.shape[2:]))
        padded = [*map(self._pixels, pulls), *[None] * (MAX_VECTORS - 1 - len(pulls))]
        self.launch(
            "step",
            x,
            *(grid, form, min_norm, len(pulls), plain(row), x, self._pixels(output), padded),
            *(plain(mean), plain(std), self._pixels(noise), plain(keys, torch.int64)),
            *(self._pixels(variance), out, statistics),
        )
        return out.to(dtype), statistics

    def feature_moments(
        self, x: Tensor, filters: Tensor, bias: Tensor, rows: int, columns: int
    ) -> tuple[Tensor, Tensor]:
        mean = x.new_empty((len(x), len(filters), rows, columns), dtype=torch.float32)
        std = torch.empty_like(mean)
        self._features(x, filters, bias, mean, std, None)
        return mean, std

    def feature_pull(
        self, x: Tensor, filters: Tensor, bias: Tensor, mean: Tensor, std: Tensor
    ) -> Tensor:
        pull = x.new_empty(x.shape, dtype=torch.float32)
        self._features(x, filters, bias, plain(mean), plain(std), pull)
        return pull.to(x.dtype)

    def _features(
        self, x: Tensor, filters: Tensor, bias: Tensor, mean: Tensor, *rest: Tensor | None
    ) -> None:
        inputs = map(plain, (x, filters, bias))
        self.launch("features", x, (*x.shape, *mean.shape[2:]), len(filters), *inputs, mean, *rest)

    def norm_forward(
        self, x: Tensor, gain: Tensor, shift: Tensor, groups: int, epsilon: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        out = x.new_empty(x.shape, dtype=torch.float32)
        mean, inverse_std = out.new_empty((len(x), groups)), out.new_empty((len(x), groups))
        self.launch(
            "norm_forward",
            x,
            *(len(x), x.shape[1] * x.shape[2], x.shape[3], groups, epsilon),
            *(*map(plain, (x, gain, shift)), mean, inverse_std, None, out, None, None),
        )
        return out.to(x.dtype), mean, inverse_std

    def norm_backward(
        self, gradient: Tensor, x: Tensor, gain: Tensor, shift: Tensor, mean: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        out = x.new_empty(x.shape, dtype=torch.float32)
        gain_gradient, shift_gradient = out.new_empty(gain.shape), out.new_empty(gain.shape)
        self.launch(
            "norm_backward",
            x,
            *(len(x), x.shape[1] * x.shape[2], x.shape[3], mean.shape[1], 0.0),
            *map(plain, (x, gain, shift, mean, scale, gradient)),
            *(out, gain_gradient, shift_gradient),
        )
        return out.to(x.dtype), gain_gradient, shift_gradient


try:
    TARGETS: dict[str, Any] = importlib.import_module("sddm_fast._native").targets
    IMPORT_ERROR = ""
except ImportError as error:
    TARGETS, IMPORT_ERROR = {}, str(error)

INSTRUCTION_SETS = [name for name in TARGETS if name != "cuda"]  # best first
BACKENDS: dict[str, Native] = {}
if INSTRUCTION_SETS:
    BACKENDS["cpu"] = Native(TARGETS[INSTRUCTION_SETS[0]], "cpu", takes_half=False)
if "cuda" in TARGETS:
    BACKENDS["cuda"] = Native(TARGETS["cuda"], "cuda", takes_half=True)
