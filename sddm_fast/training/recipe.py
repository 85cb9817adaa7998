"""Options and data → a model and a complete recipe for training it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from sddm_fast.errors import InputError
from sddm_fast.io.collection import Collection
from sddm_fast.io.images import ReadOptions
from sddm_fast.io.normalise import Stretch, fit_source_stretch, fit_stretch
from sddm_fast.models.config import Diffusion, Schedule
from sddm_fast.models.loading import load_model
from sddm_fast.models.model import Model
from sddm_fast.models.unet import UNet
from sddm_fast.training.data import Batches, pair_up
from sddm_fast.training.options import TrainOptions
from sddm_fast.training.presets import (
    FINE_TUNING_RATE,
    FINE_TUNING_STEPS,
    PRESETS,
    Preset,
    preset_for,
)

_FIT_IMAGES, _FIT_SIDE = 256, 128  # what the normalisation is fitted on


@dataclass(frozen=True)
class Recipe:
    unet: UNet
    model: Diffusion
    batches: Batches
    steps: int
    learning_rate: float


def _open(path: Path, o: TrainOptions, options: ReadOptions) -> Collection:
    return Collection(path, options, o.bands, skip=o.out)


def _open_data(
    o: TrainOptions, init: Model | None, on_gpu: bool
) -> tuple[Preset, Collection, Collection | None, Collection | None]:
    known = init.config if init else None
    options = ReadOptions(key=o.key, layout=o.layout)
    if known:
        options = replace(options, channels=known.channels, pictures=known.pictures)
    targets = _open(o.target, o, options)
    preset = PRESETS[o.preset or preset_for(targets.pictures, on_gpu)]
    options = replace(options, channels=targets.channels, pictures=targets.pictures)
    sources, paired = None, replace(options, channels=None, key=o.condition_key or o.key)
    if o.condition:
        sources = _open(o.condition, o, paired)
    if targets.pictures:
        size = o.size or (known.size if known else min(targets.side, preset.size))
        if sources is not None:
            scale = max(round(targets.side / sources.side), 1)
            # Shrinking both by the same factor keeps the pairs' scale, if it leaves whole pixels.
            size = max(size // scale, 1) * scale
            square = scale > 1 and size != targets.side
            options = replace(options, crop=square)
            paired = replace(paired, channels=sources.channels, size=size // scale, crop=square)
            sources = _open(sources.path, o, paired)
        options = replace(options, size=size)
        targets = _open(o.target, o, options)
    elif o.size:
        raise InputError("--size would change the pixel scale of physical data: use --crop")
    return preset, targets, sources, _open(o.classify, o, options) if o.classify else None


def _samples(collection: Collection, scale: int = 1) -> list[np.ndarray]:
    """The middles of evenly spread images; with `scale`, of the same sky in finer pixels."""
    images = []
    for index in np.unique(np.linspace(0, len(collection) - 1, _FIT_IMAGES).astype(int)):
        starts = (
            max(n // scale - _FIT_SIDE, 0) // 2 * scale
            for n in collection.locate(index)[0].shape[1:]
        )
        rows, columns = (slice(start, start + _FIT_SIDE * scale) for start in starts)
        images.append(collection.read(index, (rows, columns))[0])
    return images


def _describe(
    o: TrainOptions,
    preset: Preset,
    init: Model | None,
    targets: Collection,
    sources: Collection | None,
) -> Diffusion:
    scale = (o.scale or 1) if sources is None else pair_up(targets, sources)
    samples = _samples(targets, 1 if sources is None else scale)
    if init is not None:
        model = replace(init.config, learned_variance=False, bands=o.bands or init.config.bands)
        if model.condition_channels and (
            sources is None or (sources.channels, scale) != (model.condition_channels, model.scale)
        ):
            raise InputError(
                f"{o.init} is a paired model: give --condition with its bands and scale"
            )
        model = replace(
            model, size=targets.side, scale=scale if o.scale or sources else model.scale
        )
    else:
        alike = sources is not None and sources.channels == targets.channels
        if o.residual and not alike:
            raise InputError("--residual needs a condition with the target's bands")
        model = Diffusion(
            channels=targets.channels,
            size=targets.side if targets.pictures else min(targets.side, _FIT_SIDE),
            schedule=Schedule(o.schedule or preset.schedule),
            prediction=o.prediction or preset.prediction,
            bands=o.bands,
            scale=scale,
            residual=alike and (preset.residual if o.residual is None else o.residual),
        )
        if not targets.pictures:
            stretch = fit_stretch(samples)
            model = replace(model, clip=None, target=stretch, source=stretch)
    model.target.check(str(targets.path), samples[0])
    if sources is not None and not model.condition_channels:
        model = replace(model, condition_channels=sources.channels)
        if isinstance(model.target, Stretch):
            model = replace(
                model, source=fit_source_stretch(_samples(sources), samples, model.target)
            )
    if o.bands and len(o.bands) != model.source_channels:
        raise InputError(
            f"--bands names {len(o.bands)} bands, but the data has {model.source_channels}"
        )
    return model


def _adapted(init: UNet, model: Diffusion) -> UNet:
    """`init` with room for a condition, and without the variance head, which we do not train."""
    if not init.config.decoder:
        raise InputError("--init needs a diffusion model, not a feature extractor")
    inputs = model.channels + model.condition_channels
    unet, state = (
        UNet(replace(init.config, in_channels=inputs, out_channels=model.channels)),
        init.state_dict(),
    )
    stem = state["stem.conv.weight"]
    state["stem.conv.weight"] = nn.functional.pad(stem, (0, 0, 0, 0, 0, inputs - stem.shape[1]))
    for key in ("head.conv.weight", "head.conv.bias"):
        state[key] = state[key][: model.channels]
    unet.load_state_dict(state)
    return unet


def make_recipe(o: TrainOptions, on_gpu: bool) -> Recipe:
    init = load_model(o.init) if o.init else None
    if init is not None and not o.bands:
        o = replace(o, bands=init.config.bands)
    preset, targets, sources, others = _open_data(o, init, on_gpu)
    model = _describe(o, preset, init, targets, sources)
    torch.manual_seed(o.seed)
    if init is not None:
        assert isinstance(init.network, UNet)
        unet = _adapted(init.network, model)
        preset = replace(preset, steps=FINE_TUNING_STEPS, learning_rate=FINE_TUNING_RATE)
    else:
        config = replace(
            preset.unet,
            in_channels=model.channels + model.condition_channels,
            out_channels=model.channels,
        )
        if others is not None:
            config = replace(config, decoder=False, out_channels=2)
        if not o.preset and not model.pictures:
            # With nothing that sees the whole crop, a stamp or field of any size works.
            config = replace(config, groups=0, attention=(), middle_attention=False)
        unet = UNet(config)
        unet.start_as_identity()

    side = min(c.side for c in (targets, others) if c is not None)
    whole = model.pictures or (init is not None and unet.config.groups > 0)
    crop = min(o.crop or (model.size if whole else preset.crop), side)
    crop -= crop % model.scale if sources is not None else 0
    if crop < 2:
        raise InputError("the images, or --crop, are too small to train on")
    augment = o.augment or ("flip" if model.pictures else "turns")
    batches = Batches(
        targets, sources, others, model, crop, augment, o.batch_size or preset.batch_size, o.seed
    )
    return Recipe(
        unet, model, batches, o.steps or preset.steps, o.learning_rate or preset.learning_rate
    )
