import math

import numpy as np
import pytest
import torch
from hard_inputs import GEOMETRIES, KINDS, ROUNDING, image
from support import VECTORS, assert_close

from sddm_fast import ops
from sddm_fast.ops.coefficients import step_coefficients
from sddm_fast.ops.constants import MEANS, MOMENTS
from sddm_fast.ops.step import table_step

LEVELS = {"abar_t": 0.3, "abar_s": 0.36}


@pytest.mark.parametrize("name", ["step_t303", "step_t555", "step_t908"])
def test_reproduces_the_authors_program(backend, name):
    case = {
        k: torch.from_numpy(v) if v.ndim else v.item()
        for k, v in np.load(VECTORS / f"{name}.npz").items()
    }
    mean, std = backend.block_moments(case["source"], case["grid"])
    assert_close(mean, case["source_mean"], 1e-5)
    assert_close(std, case["source_std"], 1e-5)
    assert_close(
        backend.project(case["x"], case["pull"], case["grid"])[0], case["pull_tangent"], 1e-5
    )
    settings = {key: case[key] for key in ("abar_t", "abar_s", "noise")}
    x_next = backend.manifold_step(
        case["x"], case["eps"], [case["pull"]], mean, std, ratios=[case["ratio"]], **settings
    )
    assert_close(x_next, case["x_next"], 1e-5)


def inputs(shape, grid, pulls, kind="normal", dtype=torch.float32):
    x, eps, *rest = (image(k, shape).to(dtype) for k in [kind, "strided", *["normal"] * pulls])
    return x, eps, rest, *ops.block_moments(torch.rand(shape), grid)


def in_float64(op, *args, **kwargs):
    def wide(x):
        return x.double() if x.is_floating_point() else x

    args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, wide, (args, kwargs))
    return op(*args, **kwargs, backend="reference")


@pytest.mark.parametrize(
    "shape, grid, pulls, kind",
    [(*geometry, 1, "normal") for geometry in GEOMETRIES]
    + [(*GEOMETRIES[1], 1, kind) for kind in KINDS[1:]]
    + [(*GEOMETRIES[index], 1, "unaligned") for index in (0, 5)]
    + [(*GEOMETRIES[5], 3, "large mean")]
    + [(*GEOMETRIES[0], pulls, "normal") for pulls in (0, 2, 4, 7)],
)
def test_matches_float64_with_drawn_noise(backend, shape, grid, pulls, kind):
    args = inputs(shape, grid, pulls, kind)
    noise = ops.Philox(ops.philox_keys(0, range(shape[0])), 41)
    settings = {
        "ratios": [0.5 + k for k in range(pulls)],
        "noise": noise,
        "step_size": 1.5,
        **LEVELS,
    }
    # At a mean of 1000, float32 holds the drift itself to about 1e-5.
    tolerance = 3e-4 if kind == "large mean" else 2e-5
    assert_close(
        backend.manifold_step(*args, **settings),
        in_float64(ops.manifold_step, *args, **settings),
        tolerance,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape, grid", GEOMETRIES[:2])
def test_half_precision(backend, dtype, shape, grid):
    args = inputs(shape, grid, 1, dtype=dtype)
    settings = {
        "ratios": [2.0],
        "noise": ops.Philox(ops.philox_keys(0, range(shape[0])), 1),
        **LEVELS,
    }
    out = backend.manifold_step(*args, **settings)
    assert out.dtype == dtype
    assert_close(out, in_float64(ops.manifold_step, *args, **settings), 4 * ROUNDING[dtype])


@pytest.mark.parametrize("useless", ["zero", "constant", "radial"])
def test_a_pull_with_no_tangent_is_left_out(backend, useless):
    x, eps, (pull,), mean, std = inputs(*GEOMETRIES[0], 1)
    extra = {"zero": 0 * x, "constant": 0 * x + 3, "radial": 2 * x + 1}[useless]
    found = backend.manifold_step(x, eps, [extra, pull], mean, std, ratios=[1, 2], eta=0, **LEVELS)
    assert_close(
        found, ops.manifold_step(x, eps, [pull], mean, std, ratios=[2], eta=0, **LEVELS), 1e-5
    )


@pytest.mark.parametrize("form", [MEANS, MOMENTS, None])
@pytest.mark.parametrize("refine, min_norm", [(False, False), (True, True)])
def test_every_mode_and_its_statistics(backend, form, refine, min_norm):
    x, output, pulls, *moments = inputs(*GEOMETRIES[1], 2)
    c = step_coefficients(0.3, 0.36, variance="learned", clip=(-2, 0.5))
    c = c._replace(clean_x=0.3**0.5, clean_output=-(0.7**0.5))  # for a network that gives v
    row = torch.tensor((c.refinement(0.3) if refine else c).row([1.0, 3.0]))
    modes = {"noise": torch.randn_like(x), "variance": torch.randn_like(x)}
    if form is not None:
        modes |= {"pulls": pulls, "moments": tuple(moments), "form": form, "min_norm": min_norm}
    wanted = in_float64(table_step, x, output, row, **modes)
    for ours, exact in zip(backend.call(table_step, x, output, row, **modes), wanted, strict=True):
        assert_close(ours, exact, 1e-5)


def test_a_plain_step_is_ddim_in_every_variance(backend):
    x, eps, value = torch.randn(3, 1, 2, 33, 35)
    keys, (t, s) = ops.philox_keys(0, [0]), LEVELS.values()
    z = ops.philox_normal(keys, x.shape[1:], 5)
    estimate = (x - math.sqrt(1 - t) * eps) / math.sqrt(t)
    clean = estimate.clamp(-1, 1)
    small, large, share = (1 - s) / (1 - t) * (1 - t / s), 1 - t / s, (value + 1) / 2
    mean = math.sqrt(s) * clean + math.sqrt(1 - s - small) * (x - math.sqrt(t) * clean) / math.sqrt(
        1 - t
    )
    for name, variance in [
        ("small", small),
        ("large", large),
        ("learned", large**share * small ** (1 - share)),
    ]:
        row = torch.tensor(step_coefficients(t, s, variance=name, clip=(-1, 1), timestep=5).row())
        found = backend.call(table_step, x, estimate, row, keys=keys, variance=value)[0]
        assert_close(found, mean + variance**0.5 * z, 1e-5)


def test_opposed_pulls_stop_the_tangent_motion(backend):
    x, eps, (pull,), mean, std = inputs(*GEOMETRIES[0], 1)
    row = torch.tensor(step_coefficients(0.3, 0.36).refinement(0.3).row([1.0, 2.0]))
    out = backend.call(table_step, x, eps, row, pulls=[pull, -pull], moments=(mean, std))[0]
    assert_close(out, ops.restrict(x, 0.3**0.5 * mean, (0.3 * std**2 + 0.7).sqrt()), 1e-5)


def test_repeats_bit_for_bit_and_keeps_nan_in_its_plane(backend):
    x, eps, pulls, mean, std = inputs((1, 3, 16, 16), (2, 2), 1)
    eps[0, 1, 3, 3] = torch.nan
    first, second = (
        backend.manifold_step(x, eps, pulls, mean, std, ratios=[2], eta=0, **LEVELS)
        for _ in range(2)
    )
    assert torch.equal(first[:, ::2], second[:, ::2])
    assert first[0, 1, 3, 3].isnan()
