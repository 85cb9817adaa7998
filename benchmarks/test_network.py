"""The U-Net beside eager PyTorch and the inference runtimes, all in float32 on a CPU."""

import pytest
import torch
from networks import network
from support import relative_error

from sddm_fast.models.layer import Layer
from sddm_fast.training.loss import Loss

CPU_BATCH = {"adm_afhq": 1, "cifar10": 8, "s2c": 1}
GPU_BATCH = 16
PEERS = ["eager", "eager channels-last", "compiled", "onnxruntime", "openvino"]


def precision(device):
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def runtime(name, unet, x, t, folder):
    library, path, threads = (
        pytest.importorskip(name),
        folder / "unet.onnx",
        torch.get_num_threads(),
    )
    torch.onnx.export(unet, (x, t), path, input_names=["x", "t"], verbose=False)
    inputs = {"x": x.numpy(), "t": t.numpy()}
    if name == "openvino":
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        compiled = library.Core().compile_model(path, "CPU", options)
        return lambda: compiled(inputs)[0]
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    session = library.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)[0]


@pytest.mark.parametrize("contender", ["ours", *PEERS])
@pytest.mark.parametrize("name", CPU_BATCH)
@torch.no_grad()
def test_forward(name, contender, timed, device, toy, tmp_path):
    if contender in ("onnxruntime", "openvino") and device.type == "cuda":
        pytest.skip("a peer on the CPU")
    model = network(name, "reference", device, toy)
    batch = CPU_BATCH[name] if device.type == "cpu" else GPU_BATCH
    unet, size = model.network, model.config.size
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
    external = contender in ("onnxruntime", "openvino")
    call = runtime(contender, unet, x, t, tmp_path) if external else lambda: unet(x, t)
    with model.frozen(), precision(device):
        found = timed(f"forward {name}", contender, call, 5)
    assert relative_error(found, wanted) < (1e-4 if device.type == "cpu" else 5e-2)


@pytest.mark.parametrize("contender", ["ours", "fused norm alone", "eager channels-last", "eager"])
def test_training_step(contender, timed, device, toy, monkeypatch):
    backend = "reference" if "eager" in contender else "auto"
    if contender == "fused norm alone":
        monkeypatch.setattr(Layer, "_in_plain_float32", lambda *_: False)
    model = network("s2c", backend, device, toy).train().requires_grad_()
    unet, size = model.network, model.config.size
    unet.channels_last = contender != "eager"
    images = torch.randn(2, 2 if device.type == "cpu" else GPU_BATCH, 5, size, size, device=device)
    batch = {"target": images[0], "condition": images[1], "known": torch.ones_like(images[0])}
    objective = Loss(unet, model.config, 0.0, backend).to(device)
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-5, fused=True)

    def step():
        with precision(device):
            loss = objective(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    assert timed("training s2c", contender, step, 3).isfinite()
