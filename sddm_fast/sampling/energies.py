"""Energies, each as a pull: (x, the source at x's noise level, that level) → minus its gradient."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sddm_fast import ops
from sddm_fast.errors import InputError
from sddm_fast.io.images import reading
from sddm_fast.models.loading import load_model
from sddm_fast.models.model import Model
from sddm_fast.models.unet import UNet
from sddm_fast.ops import backends
from sddm_fast.sampling.lowpass import LowPass
from sddm_fast.sampling.plan import Level, Plan

Pull = Callable[[Tensor, Tensor, Level], Tensor]
FILTER_COUNT = 64


def filter_bank(channels: int) -> Tensor:
    # NumPy promises never to change this generator's stream.
    draws = np.random.RandomState(0).standard_normal((FILTER_COUNT, channels, 3, 3))
    return torch.from_numpy(draws / np.sqrt(9 * channels)).float()


def read_filters(path: Path) -> tuple[Tensor, Tensor | None]:
    with reading(path), np.load(path) as file:
        bias = torch.from_numpy(file["bias"].astype(np.float32)) if "bias" in file else None
        return torch.from_numpy(file["filters"].astype(np.float32)), bias


def as_extractor(extractor: Model | str | Path | None, device: torch.device, backend: str) -> Model:
    if extractor is None:
        raise InputError(
            "the realism energy needs --extractor: EGSDE's checkpoint, or a run of "
            "`train A --classify B`. Without one, pass --energy faithfulness"
        )
    model = extractor if isinstance(extractor, Model) else load_model(extractor, device, backend)
    if isinstance(model.network, UNet) and model.network.config.decoder:
        raise InputError("the extractor must be a domain classifier, not a diffusion model")
    return model


def by_autograd(energy: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = energy(x)
        if not isinstance(value, Tensor) or not value.requires_grad:
            raise InputError("an energy must return a tensor that depends differentiably on x")
        return -torch.autograd.grad(value.sum(), x)[0]


def _feature(plan: Plan, source: Tensor, backend: str) -> Pull:
    given = plan.settings.filters
    if isinstance(given, str | Path):
        given = read_filters(Path(given))
    filters, bias = (filter_bank(source.shape[1]), None) if given is None else given
    filters, bias = filters.to(source), None if bias is None else bias.to(source)
    backend = backends.beside(backend)
    moments = ops.feature_moments(source, filters, bias, plan.grid, backend)
    return lambda x, *_: ops.feature_pull(x, filters, bias, *moments, backend)


def _faithfulness(plan: Plan, source: Tensor, backend: str) -> Pull:
    lowpass = LowPass(source, plan.settings.lowpass)
    return lambda x, noised, _: by_autograd(lambda x: lowpass(x - noised).square(), x)


def _realism(plan: Plan, source: Tensor, backend: str) -> Pull:
    extractor = as_extractor(plan.settings.extractor, source.device, backend)

    def pull(x: Tensor, noised: Tensor, level: Level) -> Tensor:
        t = torch.full((len(x),), level.t, device=x.device)
        theirs = extractor(noised, t)
        return by_autograd(lambda x: F.cosine_similarity(extractor(x, t), theirs).mean((1, 2)), x)

    return pull


def make_pulls(plan: Plan, source: Tensor, backend: str) -> list[Pull]:
    builtin = {"feature": _feature, "faithfulness": _faithfulness, "realism": _realism}

    def custom(energy: Callable) -> Pull:
        return lambda x, _, level: by_autograd(lambda x: energy(x, source, level), x)

    return [
        builtin[energy](plan, source, backend) if isinstance(energy, str) else custom(energy)
        for energy in plan.settings.energies or ()
    ]
