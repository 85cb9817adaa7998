"""Energies, each as a pull: (x, the source at x's noise level, that level) → minus its gradient."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sddm_fast import ops
from sddm_fast.errors import InputError
from sddm_fast.io.images import reading
from sddm_fast.models.denoiser import Denoiser
from sddm_fast.models.levels import Level
from sddm_fast.models.loading import load_model
from sddm_fast.models.model import Model
from sddm_fast.ops import backends
from sddm_fast.sampling.batch import Batch
from sddm_fast.sampling.lowpass import LowPass
from sddm_fast.sampling.settings import Settings
from sddm_fast.transfer import to_device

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
    if model.denoises:
        raise InputError("the extractor must be a domain classifier, not a diffusion model")
    return model


def by_autograd(energy: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = energy(x)
        if not isinstance(value, Tensor) or not value.requires_grad:
            raise InputError("an energy must return a tensor that depends differentiably on x")
        return -torch.autograd.grad(value.sum(), x)[0]


def _feature(settings: Settings, batch: Batch, grid: tuple[int, int], on_clean: bool) -> Pull:
    given, source = settings.filters, batch.source
    if isinstance(given, str | Path):
        given = read_filters(Path(given))
    filters, bias = (filter_bank(source.shape[1]), None) if given is None else given
    filters = to_device(filters.float(), source.device)
    bias = None if bias is None else to_device(bias.float(), source.device)
    backend = backends.beside(batch.backend)
    moments = ops.feature_moments(source, filters, bias, grid, backend)

    def pull(x: Tensor, _: Tensor, level: Level) -> Tensor:
        x = x / level.signal if on_clean else x
        return ops.feature_pull(x, filters, bias, *moments, backend)

    return pull


def _faithfulness(settings: Settings, batch: Batch) -> Pull:
    lowpass = LowPass(batch.source, settings.lowpass)
    return lambda x, noised, _: by_autograd(lambda x: lowpass(x - noised).square(), x)


def _realism(settings: Settings, batch: Batch) -> Pull:
    extractor = as_extractor(settings.extractor, batch.source.device, batch.backend)
    features = batch.held.enter_context(extractor.extracting(batch.hardware, batch.precision))

    def pull(x: Tensor, noised: Tensor, level: Level) -> Tensor:
        theirs = features(noised, level)
        return by_autograd(
            lambda x: F.cosine_similarity(features(x, level), theirs).mean((1, 2)), x
        )

    return pull


class Moment(NamedTuple):
    """The level, as a user's energy gets it."""

    t: int
    abar: float


def make_pulls(
    settings: Settings,
    batch: Batch,
    model: Denoiser,
    grid: tuple[int, int] = (1, 1),
    on_clean: bool = False,
) -> list[Pull]:
    """`on_clean` says that x will be a clean estimate, faded to the level."""
    feature = partial(_feature, grid=grid, on_clean=on_clean)
    builtin: dict[str, Callable[[Settings, Batch], Pull]]
    builtin = {"feature": feature, "faithfulness": _faithfulness, "realism": _realism}

    def custom(energy: Callable) -> Pull:
        def pull(x: Tensor, _: Tensor, level: Level) -> Tensor:
            moment = Moment(round(model.time(level)), level.abar)
            return by_autograd(lambda x: energy(x, batch.source, moment), x)

        return pull

    return [
        builtin[energy](settings, batch) if isinstance(energy, str) else custom(energy)
        for energy in settings.energies or ()
    ]
