"""The U-Net beside eager PyTorch and the inference runtimes, all in float32 on a CPU."""

import functools

import pytest
import torch
from networks import network
from peers import RUNTIMES
from support import relative_error
from torch import nn

from sddm_fast.models import layer_cpu
from sddm_fast.models.trainable import Trainable
from sddm_fast.models.unet import Level
from sddm_fast.ops.packing import frozen
from sddm_fast.training.objectives import Denoising

CPU_BATCH = {"adm_afhq": 1, "cifar10": 8, "s2c": 1}
GPU_BATCH = 16
PEERS = ["eager", "eager channels-last", "compiled", "onnxruntime", "openvino"]


def precision(device):
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


@pytest.fixture
def forward(timed, device, toy, conversions):
    @torch.no_grad()
    def run(name, contender, attention):
        group = f"forward {name}" + ("" if attention else ", no attention")
        if device.type == "cuda" and (contender in RUNTIMES or not attention):
            pytest.skip("a comparison on the CPU")
        model = network(name, "reference", device, toy)
        batch = CPU_BATCH[name] if device.type == "cpu" else GPU_BATCH
        unet, size = model.network, model.config.size
        for level in unet.modules():
            if isinstance(level, Level) and not attention:
                level.attentions = nn.ModuleList()
        x = torch.randn(batch, unet.config.in_channels, size, size, device=device)
        t = torch.full((batch,), 400, device=device)
        wanted = unet(x, t)

        if contender == "ours":
            model.use_backend("auto")
        elif contender in ("eager channels-last", "compiled"):
            unet.to(memory_format=torch.channels_last).channels_last = True
        if contender == "compiled":
            # Freezing lets the compiler pack the weights once, as we do.
            unet = torch.compile(unet, dynamic=False, options={"freezing": True})
        call = functools.partial(unet, x, t)
        if contender in RUNTIMES:
            folder = conversions / f"{name}-{size}"
            folder.mkdir(parents=True, exist_ok=True)
            call = RUNTIMES[contender](unet, x, t, folder)
        with frozen(), precision(device):
            found = timed(group, contender, call, 5)
        assert relative_error(found, wanted) < (1e-4 if device.type == "cpu" else 5e-2)

    return run


@pytest.mark.parametrize("contender", ["ours", *PEERS])
@pytest.mark.parametrize("name", CPU_BATCH)
def test_forward(name, contender, forward):
    forward(name, contender, attention=True)


@pytest.mark.parametrize("contender", ["ours", "ncnn"])
@pytest.mark.parametrize("name", CPU_BATCH)
def test_forward_without_attention(name, contender, forward):
    """ncnn's converter takes all of the network but that."""
    forward(name, contender, attention=False)


@pytest.mark.parametrize("contender", ["ours", "fused norm alone", "eager channels-last", "eager"])
def test_training_step(contender, timed, device, toy, monkeypatch):
    backend = "reference" if "eager" in contender else "auto"
    if contender == "fused norm alone":
        monkeypatch.setattr(layer_cpu, "applies", lambda *_: False)
    model = network("s2c", backend, device, toy).train().requires_grad_()
    unet, size = model.network, model.config.size
    unet.channels_last = contender != "eager"
    images = torch.randn(2, 2 if device.type == "cpu" else GPU_BATCH, 5, size, size, device=device)
    batch = {"target": images[0], "condition": images[1], "noise": torch.randn_like(images[0])}
    batch["time"] = torch.rand(images.shape[1], device=device)
    objective = Denoising(Trainable(unet, model.config)).to(device)
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-5, fused=True)

    def step():
        with precision(device):
            loss = objective(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    assert timed("training s2c", contender, step, 3).isfinite()
