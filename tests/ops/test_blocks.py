import pytest
import torch
from hard_inputs import GEOMETRIES, KINDS, ROUNDING, each_block, image
from support import assert_close

from sddm_fast import ops

CASES = [(shape, grid, "normal") for shape, grid in GEOMETRIES]
CASES += [(*GEOMETRIES[1], kind) for kind in KINDS[1:]] + [(*GEOMETRIES[0], "unaligned")]
hard = pytest.mark.parametrize("shape, grid, kind", CASES)


def slack(backend, kind):
    """The reference in float32 rounds the mean itself; the kernels keep it in two parts."""
    return 3e-4 if kind == "large mean" and backend.name == "reference" else 1e-5


@hard
def test_moments_follow_their_definition(backend, shape, grid, kind):
    x = image(kind, shape)
    mean, std = backend.block_moments(x, grid)
    for slot, pixels in each_block(*shape[2:], grid):
        block = x[pixels].double().flatten(2)
        assert_close(mean[slot], block.mean(2), 3e-7 * max(x.abs().max(), 1))
        assert_close(std[slot], (block.var(2) + 1e-5).sqrt(), 1e-5)


@hard
def test_projection_is_orthogonal_and_matches_float64(backend, shape, grid, kind):
    x, v = image(kind, shape), image("strided", shape)
    tangent, normal = backend.project(x, v, grid)
    assert_close(tangent, ops.project(x.double(), v.double(), grid)[0], slack(backend, kind))
    assert_close(tangent + normal, v, 1e-6)
    for _, pixels in each_block(*shape[2:], grid):
        t, n, u = (y[pixels].double().flatten(2) for y in (tangent, normal, x))
        for direction in (n, u - u.mean(2, keepdim=True), torch.ones_like(u)):
            assert (t * direction).mean(2).abs().max() < slack(backend, kind)


def test_a_nearly_flat_block_loses_only_its_mean(backend):
    x, v = 5 + 1e-6 * torch.randn(1, 1, 8, 8), torch.randn(1, 1, 8, 8)
    assert_close(backend.project(x, v, 1)[0], v - v.mean(), 1e-6)


@hard
def test_restriction_gives_the_asked_moments(backend, shape, grid, kind):
    x = image(kind, shape)
    mean, std = torch.randn(*shape[:2], *grid), torch.rand(*shape[:2], *grid) + 0.5
    out = backend.restrict(x, mean, std)
    # In a flat block the float32 reference divides its mean's rounding by the least std.
    rounding = 1e-4 if (kind, backend.name) == ("flat", "reference") else slack(backend, kind)
    assert_close(out, ops.restrict(x.double(), mean, std), rounding)
    if kind != "flat" and x[0, 0].numel() > 8 * grid[0] * grid[1]:
        for found, wanted in zip(ops.block_moments(out, grid), (mean, std), strict=True):
            assert_close(found, wanted, 3e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape, grid", GEOMETRIES[:2])
def test_half_precision_is_rounded_once(backend, dtype, shape, grid):
    x, v = (torch.randn(shape) + 30).to(dtype), torch.randn(shape).to(dtype)
    mean, std = backend.block_moments(x, grid)
    assert mean.dtype == torch.float32
    assert_close(std, ops.block_moments(x.double(), grid)[1], 1e-5)
    tangent, out = backend.project(x, v, grid)[0], backend.restrict(x, mean * 0, std)
    assert tangent.dtype == out.dtype == dtype
    assert_close(tangent, ops.project(x.double(), v.double(), grid)[0], 4 * ROUNDING[dtype])
    assert_close(out, ops.restrict(x.double(), mean * 0, std), 4 * ROUNDING[dtype])


def test_gradients_match_finite_differences(backend):
    def loss(name, x, v, mean, std):
        tangent, normal = name.project(x, v, (2, 3))
        own_mean, own_std = name.block_moments(x, (2, 3))
        total = (tangent**3).sum() + (normal * x).sum() + (own_mean * own_std).sum()
        return total + name.restrict(x, mean, std).sin().sum()

    inputs = [
        torch.randn(1, 1, *sides, requires_grad=True) for sides in [(7, 9), (7, 9), (2, 3), (2, 3)]
    ]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(lambda *args: loss(ops, *args), exact)
    found = torch.autograd.grad(loss(backend, *inputs), inputs)
    for ours, wanted in zip(found, torch.autograd.grad(loss(ops, *exact), exact), strict=True):
        assert_close(ours, wanted, 1e-4)


def test_a_noised_source_concentrates_on_its_manifold():
    y, abar, misses = torch.rand(1, 1, 256, 256), 0.5, []
    x = abar**0.5 * y + (1 - abar) ** 0.5 * torch.randn_like(y)
    for grid in (64, 16, 4):
        wanted = (abar * ops.block_moments(y, grid)[1] ** 2 + 1 - abar).sqrt()
        misses.append((ops.block_moments(x, grid)[1] - wanted).abs().mean())
    assert misses[0] > 2.5 * misses[1] > 2.5**2 * misses[2]
