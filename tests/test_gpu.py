"""What only a GPU can show. tests/ops and tests/sampling run their kernels there too."""

from unittest import mock

import pytest
import torch
from support import cli, random_unet, relative_error, write_pictures

from sddm_fast import load_model, translate
from sddm_fast.models import graphs, hardware
from sddm_fast.models.model import Model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def test_cuda_passes_the_self_check():
    assert hardware.choose().backend != "reference"


def test_cuda_graphs_follow_the_weights(monkeypatch):
    monkeypatch.setattr(graphs, "record", record := mock.Mock(wraps=graphs.record))
    model = Model(random_unet().cuda()).requires_grad_(False)
    images = torch.rand(2, 3, 16, 16, device="cuda")
    before = translate(model, images, steps=3, precision="float32")
    record.reset_mock()
    assert relative_error(translate(model, images, steps=3, precision="float32"), before) < 1e-4
    assert record.call_count == 1
    model.network.head.conv.weight.mul_(2)
    after = translate(model, images, steps=3, precision="float32")
    model.use_backend("reference")
    assert relative_error(after, translate(model, images, steps=3, precision="float32")) < 1e-3
    assert relative_error(after, before) > 1e-2


def test_cuda_bfloat16_stays_near_float32(photo_model):
    model, images = load_model(photo_model, "cuda"), torch.rand(2, 3, 16, 16)
    exact = translate(model, images, precision="float32")
    assert 0 < (translate(model, images) - exact).abs().mean() < 0.05


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_cuda_trains_and_samples(precision, tmp_path):
    pictures, run = write_pictures(tmp_path / "in", 4), tmp_path / "run"
    cli(
        "train", pictures, "--out", run, "--preset", "small", "--steps", 3, "--precision", precision
    )
    assert "on cuda" in cli("sample", pictures, "--model", run, "--out", tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.png"))) == 4
