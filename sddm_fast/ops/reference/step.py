from collections.abc import Sequence

import torch
from torch import Tensor

from sddm_fast.ops.coefficients import FIRST_RATIO, Coefficients
from sddm_fast.ops.constants import MOMENTS, NEGLIGIBLE_TANGENT, STEP_STREAM, statistics_dtype
from sddm_fast.ops.reference.blocks import Blocks
from sddm_fast.ops.reference.min_norm import min_norm as solve_min_norm
from sddm_fast.ops.reference.noise import philox_normal
from sddm_fast.ops.reference.project import tangents
from sddm_fast.ops.reference.restrict import restrict


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((-2, -1))


def drift_of(x: Tensor, output: Tensor, c: Coefficients) -> Tensor:
    clean = (c.clean_x * x + c.clean_output * output).clamp(c.clip_low, c.clip_high)
    return c.drift_clean * clean + c.drift_x * x


def combine(
    vectors: Sequence[Tensor], parts: Sequence[Tensor], ratios: Tensor, min_norm: bool
) -> tuple[Tensor, Tensor]:
    """v and the statistics, from the drift and the pulls and their tangent parts."""
    size = len(parts)
    dots = {(i, j): _dot(parts[i], parts[j]) for i in range(size) for j in range(i + 1)}
    gram = torch.stack([dots[max(i, j), min(i, j)] for i in range(size) for j in range(size)], -1)
    gram = gram.unflatten(-1, (size, size))
    drift_squares = dots[0, 0]

    scales, active = [torch.ones_like(drift_squares)], [torch.ones_like(drift_squares).bool()]
    for k in range(1, size):
        negligible = dots[k, k] <= NEGLIGIBLE_TANGENT**2 * _dot(vectors[k], vectors[k])
        scale = ratios[k - 1] * drift_squares.sqrt() / dots[k, k].sqrt()
        scales.append(torch.where(negligible, 0, scale))
        active.append(~negligible)
    scale, taking_part = torch.stack(scales, -1), torch.stack(active, -1)
    gram = gram * scale[..., :, None] * scale[..., None, :]
    weights = solve_min_norm(gram, taking_part) if min_norm else taking_part.to(gram.dtype)

    factors = (weights * scale)[..., None, None]
    v = factors[:, :, 0] * parts[0]
    for k in range(1, size):
        v = v + factors[:, :, k] * parts[k]
    normal_norm = torch.linalg.vector_norm(vectors[0] - parts[0], dim=(-2, -1))
    alignment = torch.where(drift_squares > 0, (weights * gram[..., 0]).sum(-1) / drift_squares, 0)
    norms = torch.stack([drift_squares.sqrt(), normal_norm, alignment], -1)
    return v, torch.cat([norms, weights], -1)


def read_row(row: Tensor) -> tuple[Coefficients, Tensor]:
    """The columns by name, still on the device, and the ratios."""
    return Coefficients(*row[:FIRST_RATIO].unbind()), row[FIRST_RATIO:]  # type: ignore[arg-type]


def step(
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
    dtype, wide = x.dtype, statistics_dtype(x)
    c, ratios = read_row(row.to(wide))
    x = x.to(wide)
    drift = drift_of(x, output.to(wide), c)
    y = c.keep_x * x
    if keys is not None:
        noise = philox_normal(keys, x.shape[1:], row[FIRST_RATIO - 1].long(), STEP_STREAM)
    if noise is not None:
        sigma = c.sigma if variance is None else c.sigma * (c.sigma_slope * variance.to(wide)).exp()
        y = y + sigma * noise.to(wide)
    if mean is None or std is None:
        return (y + c.keep_normal * drift).to(dtype), x.new_zeros((*x.shape[:2], 4))

    blocks = Blocks(x, *mean.shape[-2:])
    vectors = [drift, *(pull.to(wide) for pull in pulls)]
    split = [blocks.split(vector) for vector in vectors]
    if form == MOMENTS:
        split = tangents(blocks, blocks.split(x), split)
    else:
        split = [vector - blocks.mean(vector) for vector in split]
    parts = [blocks.join(part) for part in split]
    v, statistics = combine(vectors, parts, ratios, min_norm)
    y = y + c.keep_normal * (drift - parts[0]) + c.step_size * v

    target_mean = c.mean_scale * mean.to(wide)
    if form == MOMENTS:
        y = restrict(
            y, target_mean, (c.variance_scale * std.to(wide) ** 2 + c.variance_floor).sqrt()
        )
    else:
        y = blocks.split(y)
        y = blocks.join(y + (blocks.per_block(target_mean) - blocks.mean(y)))
    return y.to(dtype), statistics
