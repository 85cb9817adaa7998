"""The compiled backends: lay tensors out as the kernels expect, allocate, and pass addresses."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def plain(x: Tensor | None, dtype: torch.dtype = torch.float32) -> Any:
    """x as a contiguous array of that type; no copy if it is one already."""
    if x is None or (x.dtype is dtype and x.is_contiguous() and not x.is_neg()):
        return x
    return x.to(dtype).resolve_neg().contiguous()


class Native:
    """One target of the extension: an instruction set, or CUDA."""

    def __init__(self, target: Any, device_type: str, takes_half: bool) -> None:
        self.target, self.device_type, self.takes_half = target, device_type, takes_half

    def launch(self, kernel: str, like: Tensor, /, **fields: Any) -> None:
        """Run on the device and type of `like`, with the fields that csrc/core/args.h names."""
        if like.numel() == 0:
            return
        stream = torch.cuda.current_stream(like.device).cuda_stream if like.is_cuda else 0
        where = (torch.get_num_threads(), like.device.index or 0, stream, _TYPES.get(like.dtype, 0))
        getattr(self.target, kernel)(*where, **fields)

    def _pixels(self, x: Tensor | None) -> Any:
        return plain(x, x.dtype if x is not None and self.takes_half else torch.float32)

    def block_moments(self, x: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        x = self._pixels(x)
        mean = x.new_empty((*x.shape[:2], rows, columns), dtype=torch.float32)
        std = torch.empty_like(mean)
        self.launch("block_moments", x, grid=(*x.shape, rows, columns), x=x, mean=mean, std=std)
        return mean, std

    def project(self, x: Tensor, v: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        dtype, x, v = x.dtype, self._pixels(x), self._pixels(v)
        tangent, normal = x.new_empty(x.shape), x.new_empty(x.shape)
        grid = (*x.shape, rows, columns)
        self.launch("project", x, grid=grid, x=x, v=v, tangent=tangent, normal=normal)
        return tangent.to(dtype), normal.to(dtype)

    def restrict(self, x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        dtype, x = x.dtype, self._pixels(x)
        out = x.new_empty(x.shape)
        grid = (*x.shape, *mean.shape[2:])
        self.launch("restrict", x, grid=grid, x=x, mean=plain(mean), std=plain(std), out=out)
        return out.to(dtype)

    def min_norm(self, gram: Tensor) -> Tensor:
        dtype, size, gram = gram.dtype, gram.shape[-1], plain(gram, torch.float64)
        weights = gram.new_empty(gram.shape[:-1])
        problems = weights.numel() // size
        self.launch("min_norm", gram, problems=problems, vectors=size, gram=gram, weights=weights)
        return weights.to(dtype)

    def philox_normal(
        self, keys: Tensor, shape: Sequence[int], timestep: int, stream: int
    ) -> Tensor:
        out = keys.new_empty((len(keys), *shape), dtype=torch.float32)
        grid, keys = (*out.shape, 1, 1), plain(keys, keys.dtype)
        self.launch("noise", out, grid=grid, keys=keys, timestep=timestep, stream=stream, out=out)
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
        self.launch(
            "step",
            x,
            grid=(*x.shape, *((1, 1) if mean is None else mean.shape[2:])),
            form=form,
            min_norm=min_norm,
            pull_count=len(pulls),
            row=plain(row),
            x=x,
            output=self._pixels(output),
            pulls=[*map(self._pixels, pulls)],
            source_mean=plain(mean),
            source_std=plain(std),
            noise=self._pixels(noise),
            keys=plain(keys, torch.int64),
            variance=self._pixels(variance),
            out=out,
            statistics=statistics,
            workspace=self._workspace(mean, len(pulls)),
        )
        return out.to(dtype), statistics

    def _workspace(self, mean: Tensor | None, pulls: int) -> Tensor | None:
        """What CUDA's step passes between its launches; csrc/cuda/step.cuh lays it out."""
        if mean is None:
            return None
        k, planes = 1 << pulls.bit_length(), mean.shape[0] * mean.shape[1]
        return mean.new_empty(planes * k + mean.numel() * k * (k + 3) // 2, dtype=torch.float32)

    def feature_moments(
        self, x: Tensor, filters: Tensor, bias: Tensor, rows: int, columns: int
    ) -> tuple[Tensor, Tensor]:
        mean = x.new_empty((len(x), len(filters), rows, columns), dtype=torch.float32)
        std = torch.empty_like(mean)
        self._features(x, filters, bias, mean, std=std)
        return mean, std

    def feature_pull(
        self, x: Tensor, filters: Tensor, bias: Tensor, mean: Tensor, std: Tensor
    ) -> Tensor:
        pull = x.new_empty(x.shape, dtype=torch.float32)
        self._features(x, filters, bias, plain(mean), std=plain(std), pull=pull)
        return pull.to(x.dtype)

    def _features(
        self, x: Tensor, filters: Tensor, bias: Tensor, mean: Tensor, **rest: Tensor
    ) -> None:
        self.launch(
            "features",
            x,
            grid=(*x.shape, *mean.shape[2:]),
            filter_count=len(filters),
            x=plain(x),
            filters=plain(filters),
            bias=plain(bias),
            mean=mean,
            **rest,
        )

    def norm_forward(
        self, x: Tensor, gain: Tensor, shift: Tensor, groups: int, epsilon: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        out = x.new_empty(x.shape, dtype=torch.float32)
        mean, inverse_std = out.new_empty((len(x), groups)), out.new_empty((len(x), groups))
        self._norm("norm_forward", x, gain, shift, mean, inverse_std, epsilon=epsilon, out=out)
        return out.to(x.dtype), mean, inverse_std

    def norm_backward(
        self, gradient: Tensor, x: Tensor, gain: Tensor, shift: Tensor, mean: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        out = x.new_empty(x.shape, dtype=torch.float32)
        gain_gradient, shift_gradient = out.new_empty(gain.shape), out.new_empty(gain.shape)
        results = {"out": out, "gain_gradient": gain_gradient, "shift_gradient": shift_gradient}
        self._norm(
            "norm_backward", x, gain, shift, mean, scale, out_gradient=plain(gradient), **results
        )
        return out.to(x.dtype), gain_gradient, shift_gradient

    def _norm(
        self,
        kernel: str,
        x: Tensor,
        gain: Tensor,
        shift: Tensor,
        mean: Tensor,
        inverse_std: Tensor,
        **rest: Any,
    ) -> None:
        self.launch(
            kernel,
            x,
            images=len(x),
            pixels=x.shape[1] * x.shape[2],
            channels=x.shape[3],
            groups=mean.shape[1],
            x=plain(x),
            gain=plain(gain),
            shift=plain(shift),
            mean=plain(mean),
            inverse_std=plain(inverse_std),
            **rest,
        )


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
