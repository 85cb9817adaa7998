"""The two Triton passes between a GPU's convolutions, for the U-Net's own use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sddm_fast.errors import InputError
from sddm_fast.ops import registry
from sddm_fast.ops.constants import HALVE, activated_shape, sums_shape

_SUMS = "sddm_fast_sums"  # an attribute of finish's result: it lives exactly as long as the map


def _fake_sums(x: Tensor) -> Tensor:
    return x.new_empty(sums_shape(x), dtype=torch.float32)


def _fake_activate(sources: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    x, (groups, _, _, resample, keep_raw) = sources[0], rest[-5:]
    shape = activated_shape(sources, resample)
    mean = x.new_empty((len(x), groups), dtype=torch.float32)
    return x.new_empty(shape), x.new_empty(shape if keep_raw else 0), mean, registry.like(mean)


# The kernels take (B, H, W, C).
_sums = registry.define("map_sums", "Tensor x", "Tensor", _fake_sums)
_finish = registry.define(
    "finish",
    "Tensor x, Tensor[] biases, Tensor? residual",
    "(Tensor, Tensor)",
    lambda x, *_: (registry.like(x), _fake_sums(x)),
)
_activate = registry.define(
    "activate",
    "Tensor[] sources, Tensor[] sums, Tensor[] biases, Tensor? gain, Tensor? shift, "
    "Tensor? scale_shift, int groups, float epsilon, bool silu, int resample, bool keep_raw",
    "(Tensor, Tensor, Tensor, Tensor)",
    _fake_activate,
)


def _require(fits: bool, maps: Sequence[Tensor], tables: Sequence[Tensor | None]) -> None:
    """The kernels trust their addresses."""
    images, channels = len(maps[0]), sum(x.shape[1] for x in maps)
    rows = [(channels,), (images, channels)]
    if not fits or any(table is not None and table.shape not in rows for table in tables):
        raise InputError(f"{[tuple(x.shape) for x in maps]} does not fit this network's layer")


def finish(x: Tensor, biases: Sequence[Tensor], residual: Tensor | None = None) -> Tensor:
    """x + biases + residual. A bias is (C,) or (B, C); a residual of half the size is doubled.

    The result carries its moments for `activate`, so it must not be changed in place.
    """
    fits = residual is None or any(
        (*residual.shape[:2], zoom * residual.shape[2], zoom * residual.shape[3]) == x.shape
        for zoom in (1, 2)
    )
    _require(fits, [x], biases)
    residual = None if residual is None else residual.permute(0, 2, 3, 1)
    out, sums = _finish("triton", x.permute(0, 2, 3, 1), list(biases), residual)
    out = out.permute(0, 3, 1, 2)
    setattr(out, _SUMS, sums)
    return out


def activate(
    sources: Sequence[Tensor],
    biases: Sequence[Tensor],
    norm: nn.GroupNorm | None,
    scale_shift: Tensor | None,
    silu: bool,
    resample: int,
    keep_raw: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """resample(silu(norm(cat(sources) + biases) * (1 + scale) + shift)), for one or two sources.

    With `keep_raw` also resample(cat(sources)), which costs no second read.
    """
    maps = [x.permute(0, 2, 3, 1) for x in sources]
    (images, height, width, _), channels = maps[0].shape, sum(x.shape[3] for x in maps)
    gain, shift, groups, epsilon = (
        (None, None, 0, 0.0)
        if norm is None
        else (norm.weight, norm.bias, norm.num_groups, norm.eps)
    )
    fits = (
        len(maps) <= 2
        and maps[-1].shape[:3] == (images, height, width)
        and (resample != HALVE or height % 2 == width % 2 == 0)
        and (scale_shift is None or scale_shift.shape == (images, 2 * channels))
    )
    _require(fits, sources, [*biases, gain, shift])
    sums = [
        getattr(source, _SUMS) if hasattr(source, _SUMS) else _sums("triton", x)
        for source, x in (zip(sources, maps, strict=True) if groups else ())
    ]
    rest = (gain, shift, scale_shift, groups, epsilon, silu, resample, keep_raw)
    out, raw, _, _ = _activate("triton", maps, sums, list(biases), *rest)
    return out.permute(0, 3, 1, 2), raw.permute(0, 3, 1, 2) if keep_raw else None
