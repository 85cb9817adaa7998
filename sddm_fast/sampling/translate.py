"""The sampling loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sddm_fast import ops
from sddm_fast.errors import InputError
from sddm_fast.io.normalise import upsample
from sddm_fast.models.loading import as_model
from sddm_fast.models.model import Model
from sddm_fast.models.unet import UNet, pad_to_multiple
from sddm_fast.ops import backends, checks
from sddm_fast.sampling.denoiser import Denoiser
from sddm_fast.sampling.methods import Plain, method_for
from sddm_fast.sampling.network import Runner, default_precision, default_tile, without_tf32
from sddm_fast.sampling.plan import Plan, make_plan
from sddm_fast.sampling.settings import Settings, make_settings
from sddm_fast.sampling.trace import Trace


def _multiple(model: Model) -> int:
    return model.network.config.multiple if isinstance(model.network, UNet) else 1


def plan_for(model: Model, settings: Settings, sides: Sequence[int]) -> Plan:
    """The plan for sources of this height and width, once they are upsampled and padded."""
    if isinstance(model.network, UNet) and not model.network.config.decoder:
        raise InputError("this is a feature extractor: pass it as --extractor, beside a model")
    scale, multiple = settings.scale or model.config.scale, _multiple(model)
    height, width = (-(-side * scale // multiple) * multiple for side in sides)
    return make_plan(settings, model.config, height, width)


def run_loop(
    method: Plain, denoiser: Denoiser, on_step: Callable[[float], object] | None
) -> Tensor:
    """Nothing here reads a value back from the device."""
    visits = method.plan.visits
    table = torch.tensor([visit.row for visit in visits], dtype=torch.float32)
    x = method.start()
    for visit, row in zip(visits, table.to(x.device, non_blocking=True), strict=True):
        prediction = denoiser(x, visit)
        if visit.guided:
            x = method.guided_step(x, prediction, visit, row)
        else:
            x = method.step(x, prediction, row)[0]
        if on_step:
            on_step(1 / len(visits))
    return x


@torch.inference_mode(False)  # energies need autograd, whatever mode the caller is in
@torch.no_grad()
def translate(
    model: Any,
    images: Tensor,
    method: str = "sddm",
    seed: int = 0,
    keys: Sequence[str | int] | None = None,
    *,
    draw: int = 0,
    backend: str | None = None,
    trace: Trace | None = None,
    on_step: Callable[[float], object] | None = None,
    **settings: Any,
) -> Tensor:
    """Translates (B, C, H, W) images in the model's range; docs/use.md lists the settings.

    An image's noise depends on `seed`, `draw` and its key (by default its index), and nothing else.
    `backend` is for the sampler's ops, and is the model's by default. `on_step` gets the share of
    the work that each network call completes.
    """
    checks.images("images", images)
    model = as_model(model, images)
    config, device = model.config, model.device or images.device
    plan = plan_for(model, make_settings(method=method, **settings), images.shape[2:])
    s, backend = plan.settings, backend or model.backend
    backends.choose(backend, device, torch.float32)
    if images.shape[1] != config.source_channels:
        raise InputError(
            f"the model takes {config.source_channels} channels, not {images.shape[1]}"
        )
    if keys is not None and len(keys) != len(images):
        raise InputError(f"give one key per image, not {len(keys)} for {len(images)}")
    if not images.isfinite().all():
        raise InputError("the images hold NaN or infinite values: fill them first")

    source = images.to(device, torch.float32, copy=True)
    if s.scale and s.scale > 1:
        source = config.source.encode(upsample(config.source.decode(source), s.scale))
    height, width = source.shape[2:]
    source = pad_to_multiple(source, _multiple(model)).contiguous()
    streams = ops.philox_keys(seed, range(len(images)) if keys is None else keys, draw).to(device)
    runner = Runner(
        model, s.precision or default_precision(model, device), s.tile or default_tile(model)
    )
    with model.frozen(), without_tf32(device):
        stepper = method_for(plan)(plan, config, source, streams, backend)
        denoiser = Denoiser(runner, config, s, source)
        x = run_loop(stepper, denoiser, on_step)
    if not denoiser.finite or not x.isfinite().all():
        raise InputError(
            "the network or an energy gave non-finite values: check the weights and the inputs' "
            "range, or use precision float32"
        )
    for visit, statistics in stepper.statistics if trace is not None else ():
        trace.add(visit, statistics)  # type: ignore[union-attr]
    x = x[..., :height, :width]
    return (x.clamp(*config.clip) if config.clip else x).to(images).contiguous()
