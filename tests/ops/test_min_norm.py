import pytest
import torch
from support import assert_close


def problems(size):
    full, thin = torch.randn(size, 12).double(), torch.randn(size, 2).double()
    scaled = full * torch.logspace(-3, 3, size).double()[:, None]
    repeated, with_zero = full[torch.arange(size) // 2], full * (torch.arange(size) > 0)[:, None]
    sets = [full, thin, thin + 3, scaled, repeated, with_zero, 0 * full, 1e-10 * full, 1e15 * full]
    return torch.stack([vectors @ vectors.T for vectors in sets])


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_weights_meet_the_kkt_conditions(backend, size):
    gram = problems(size)
    weights = backend.min_norm(gram)
    assert (weights >= 0).all()
    assert_close(weights.sum(1), torch.ones(len(gram)), 1e-12)
    along = (gram @ weights[..., None])[..., 0]
    norm, diagonal = (along * weights).sum(1, keepdim=True), gram.diagonal(dim1=1, dim2=2)
    assert (along - norm >= -1e-7 * (diagonal * diagonal.amin(1, keepdim=True)).sqrt()).all()


def test_known_answers_in_any_order_and_batch_shape(backend):
    vectors = torch.tensor([[2.0, 0], [0, 1], [5, 5]])
    wanted = torch.tensor([0.2, 0.8, 0])
    orders = torch.tensor([[[0, 1, 2], [2, 0, 1]]])
    assert_close(backend.min_norm(vectors[orders] @ vectors[orders].mT), wanted[orders], 1e-6)
    assert_close(
        backend.min_norm(torch.tensor([[1.0, -3], [-3, 9]])), torch.tensor([0.75, 0.25]), 1e-6
    )


def test_nan_is_not_hidden(backend):
    assert backend.min_norm(torch.full((2, 2), torch.nan)).isnan().all()
