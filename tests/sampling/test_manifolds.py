"""What holds for every manifold."""

from contextlib import ExitStack

import pytest
import torch
from support import assert_close

from sddm_fast import ops
from sddm_fast.models import hardware
from sddm_fast.models.levels import CLEAN, Level
from sddm_fast.sampling.batch import Batch
from sddm_fast.sampling.manifolds import BlockMeans, BlockMoments, LowFrequencies, Masked

MANIFOLDS = {
    "moments": lambda batch: BlockMoments(batch, (2, 3)),
    "means": lambda batch: BlockMeans(batch, (2, 3)),
    "lowpass": lambda batch: LowFrequencies(batch, 4),
    "mask": lambda batch: Masked(batch.source, (batch.source[:, :1] > 0).float(), 2),
}


@pytest.fixture(params=[(8, 12), (13, 17)])
def batch(request):
    y, keys = torch.randn(2, 3, *request.param), ops.philox_keys(0, "ab")
    return Batch(y, y, None, 3, keys, 0, hardware.choose("cpu"), "float32", None, ExitStack())


@pytest.fixture(params=MANIFOLDS)
def manifold(request, batch):
    return MANIFOLDS[request.param](batch)


def test_the_source_lies_on_it(manifold, batch):
    assert_close(manifold.restrict(batch.source), batch.source, 1e-4)


@pytest.mark.parametrize("level", [CLEAN, Level.of(0.5)])
def test_restricting_twice_is_restricting_once(manifold, batch, level):
    x = torch.randn_like(batch.source) + 3
    once = manifold.restrict(x, level, 7)
    assert (once - x).abs().max() > 1
    assert_close(manifold.restrict(once, level, 7), once, 1e-4)


def test_the_tangent_is_an_orthogonal_projection(manifold, batch):
    x, v = manifold.restrict(torch.randn_like(batch.source)), torch.randn_like(batch.source)
    along = manifold.tangent(x, v)
    assert_close(manifold.tangent(x, along), along, 1e-5)
    assert abs((along * (v - along)).sum()) < 1e-3 and 0 < along.norm() < v.norm()


def test_a_short_move_along_the_tangent_stays_on_it(manifold, batch):
    x, v = manifold.restrict(torch.randn_like(batch.source)), 0.01 * torch.randn_like(batch.source)
    along, anywhere = (
        (manifold.restrict(x + move) - x - move).norm() for move in (manifold.tangent(x, v), v)
    )
    assert along < 0.1 * anywhere
