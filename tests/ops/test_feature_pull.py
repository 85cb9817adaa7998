import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hard_inputs import ROUNDING, image
from support import VECTORS, assert_close, relative_error

from sddm_fast import ops


def features(x, filters, bias):
    return F.conv2d(F.pad(x, (1, 1, 1, 1), mode="reflect"), filters.double(), bias.double()).relu()


def by_autograd(x, filters, bias, mean, std):
    x = x.double().requires_grad_()
    f = features(x, filters, bias)
    return -torch.autograd.grad((f - ops.restrict(f, mean, std)).square().sum(), x)[0]


@pytest.mark.parametrize(
    "shape, count, grid, kind",
    [
        ((2, 3, 16, 32), 64, (1, 2), "normal"),
        ((1, 5, 13, 19), 7, (3, 2), "strided"),
        ((1, 1, 2, 2), 3, (1, 1), "normal"),
        ((1, 1, 5, 18), 70, (5, 1), "normal"),
        ((1, 2, 29, 37), 5, (1, 1), "normal"),
        ((1, 3, 8, 8), 16, (2, 2), "flat"),
        ((1, 1, 8, 8), 16, (1, 1), "large mean"),
    ],
)
def test_matches_autograd(network_backend, shape, count, grid, kind):
    x, y = image(kind, shape), torch.rand(shape)
    filters, bias = torch.randn(count, shape[1], 3, 3) / 4, torch.randn(count) / 4
    moments = network_backend.feature_moments(y, filters, bias, grid)
    for found, wanted in zip(
        moments, ops.block_moments(features(y.double(), filters, bias), grid), strict=True
    ):
        assert_close(found, wanted, 1e-5)
    pull = network_backend.feature_pull(x, filters, bias, *moments)
    # A flat block's slope is 1e5, and multiplies the rounding of its float32 features.
    assert relative_error(pull, by_autograd(x, filters, bias, *moments)) < (
        2e-2 if kind == "flat" else 1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(network_backend, dtype):
    x, filters = torch.randn(1, 3, 9, 9).to(dtype), torch.randn(8, 3, 3, 3) / 5
    moments = torch.rand(2, 1, 8, 2, 2)
    pull = network_backend.feature_pull(x, filters, None, *moments)
    assert pull.dtype == dtype
    assert relative_error(pull, by_autograd(x, filters, torch.zeros(8), *moments)) < ROUNDING[dtype]


def test_reproduces_the_authors_program(network_backend):
    case = {k: torch.as_tensor(v) for k, v in np.load(VECTORS / "step_t303.npz").items()}
    bank = case["filters"], case["bias"]
    moments = network_backend.feature_moments(case["source"], *bank, int(case["grid"]))
    assert_close(network_backend.feature_pull(case["x"], *bank, *moments), case["pull"], 1e-5)
