"""The U-Net as a GPU runs it. With no GPU, Triton is interpreted."""

import copy

import pytest
import rehearsal  # noqa: F401  (it hastens the interpreter)
import torch
from support import random_unet, relative_error

from sddm_fast.models.runner import running

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NETWORKS = {
    # Groups of 6 and 9 straddle the joined sources.
    "ddpm": {"widths": (6, 12), "groups": 2, "attention": (1,), "pad_after": True},
    "adm": {"widths": (8, 16), "groups": 1, "scale_shift": True, "residual_resampling": True},
    "no norm": {"groups": 0, "scale_shift": True, "middle_attention": False},
}


def both(name):
    plain = random_unet(**NETWORKS[name]).to(DEVICE).eval().requires_grad_(False)
    for parameter in plain.parameters():
        parameter += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    ours = copy.deepcopy(plain)
    ours.use_backend("triton")
    return ours, plain


@pytest.mark.parametrize(
    "name, precision, tolerance",
    [
        ("ddpm", "float32", 1e-5),
        ("adm", "float32", 1e-5),
        ("no norm", "float32", 1e-5),
        ("adm", "float16", 5e-3),
    ],
)
def test_triton_network_matches_the_reference(name, precision, tolerance):
    (ours, plain), x = both(name), torch.randn(2, 3, 5, 8, device=DEVICE)
    t = torch.tensor([3, 700], device=DEVICE)
    with running(ours, precision) as call, running(plain, "float32") as exact:
        assert 0 < relative_error(call(x, t), exact(x, t)) < tolerance
