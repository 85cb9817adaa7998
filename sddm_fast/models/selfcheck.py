"""A backend against the reference: each op, a small network, and the replay of its graph."""

import copy

import torch
from torch import Tensor

from sddm_fast.models.config import UNetConfig
from sddm_fast.models.runner import running
from sddm_fast.models.unet import UNet
from sddm_fast.ops import backends, selfcheck

_TOLERANCES = {"float32": selfcheck.TOLERANCE, "float16": 1e-2, "bfloat16": 5e-2}


@torch.inference_mode(False)
@torch.no_grad()
def mismatch(backend: str, device: torch.device, precision: str, graphs: bool) -> str | None:
    """The first thing that fails or differs, if any does."""
    with torch.autocast(device.type, enabled=False):
        return selfcheck.mismatch(backend, device) or _network(backend, device, precision, graphs)


def _network(backend: str, device: torch.device, precision: str, graphs: bool) -> str | None:
    generator = torch.Generator().manual_seed(0)
    # From 64 channels on, Triton's kernels are the ones that a real network will use.
    widths = (16, 16) if backend == "cpu" else (64, 64)
    small = UNetConfig(3, 3, widths, blocks=1, groups=2, scale_shift=True, residual_resampling=True)
    with torch.device("meta"):  # so that the caller's random numbers are left alone
        plain = UNet(small)
    weights = {
        name: torch.randn(blank.shape, generator=generator) / (blank[0].numel() + 3) ** 0.5
        for name, blank in plain.state_dict().items()
    }
    plain.load_state_dict(weights, assign=True)
    inputs = torch.randn((2, 1, 3, 8, 8), generator=generator).to(device)
    t = torch.full((1,), 500.0, device=device)
    ours = copy.deepcopy(plain.to(device).eval())
    ours.use_backend(backends.beside(backend))

    def output(unet: UNet, x: Tensor) -> Tensor:
        with running(unet, *(("float32", False) if unet is plain else (precision, graphs))) as call:
            return call(x, t)

    def replayed(unet: UNet) -> Tensor:
        output(unet, inputs[0])  # a shape's second run is recorded
        return output(unet, inputs[1])

    cases = {"a network call": lambda unet: output(unet, inputs[0])}
    if graphs:
        cases["a graph's replay"] = replayed
    lines = (
        selfcheck.difference(name, case, ours, plain, _TOLERANCES[precision])
        for name, case in cases.items()
    )
    return next(filter(None, lines), None)
