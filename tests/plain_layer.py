"""ops/triton/layer.py in plain PyTorch, on (B, H, W, C) maps."""

import torch
import torch.nn.functional as F

from sddm_fast.ops.constants import DOUBLE, HALVE, statistics_dtype, sums_shape


def _lanes(table):
    return table[..., None, None, :]


def _resampled(x, resample):
    if resample == DOUBLE:
        return x.repeat_interleave(2, 1).repeat_interleave(2, 2)
    return x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).mean((2, 4)) if resample == HALVE else x


def map_sums(x):
    return torch.zeros(sums_shape(x))  # activate takes its moments from the maps themselves


def finish(x, biases, residual):
    y = sum(map(_lanes, biases), x.to(statistics_dtype(x)))
    if residual is not None:
        y = y + (residual if residual.shape == x.shape else _resampled(residual, DOUBLE))
    return y.to(x.dtype).contiguous(), map_sums(x)


def activate(sources, _, biases, gain, shift, scale_shift, groups, epsilon, silu, resample, raw):
    joined = torch.cat(sources, 3).to(statistics_dtype(sources[0]))
    y = sum(map(_lanes, biases), joined)
    if groups:
        y = F.group_norm(y.movedim(3, 1), groups, eps=epsilon).movedim(1, 3)
        y = y * _lanes(gain) + _lanes(shift)
    if scale_shift is not None:
        scale, offset = _lanes(scale_shift.to(y.dtype)).chunk(2, 3)
        y = y * (1 + scale) + offset
    maps = [_resampled(x, resample) for x in (F.silu(y) if silu else y, joined)]
    out, same = (x.to(sources[0].dtype).contiguous() for x in maps)
    return out, same if raw else same.new_empty(0), *torch.zeros(2, len(out), groups)
