"""A translation in the user's own units. The command and Python both come through here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sddm_fast.errors import ImageError, InputError
from sddm_fast.io.normalise import Stretch, fill_holes
from sddm_fast.models.denoiser import Denoiser
from sddm_fast.sampling.settings import Settings
from sddm_fast.sampling.sources import enlarged, masks_for, result_sides, scale_of
from sddm_fast.sampling.telescope import check_sigma, in_target_units, noise_maps
from sddm_fast.sampling.translate import content_key, plan_for, split_keywords, translate_encoded
from sddm_fast.survey.background import padding_of, quantile
from sddm_fast.survey.bands import band_places, check_bands, in_all_bands


def _kept(
    model: Denoiser, s: Settings, sources: Sequence[Tensor], results: Sequence[Tensor]
) -> list[Tensor]:
    """The results with their sources put back where nothing may change: a VAE moves every pixel."""
    if s.mask is None and s.strength != 0:
        return list(results)
    units = model.config.source
    if scale_of(model, s) != 1:
        sources = [units.decode(enlarged(model, s, units.encode(x[None])))[0] for x in sources]
    if model.config.condition_channels and isinstance(units, Stretch):
        sources = [in_target_units(model.config, x) for x in sources]
    if s.strength == 0:
        return list(sources)
    masks = masks_for(s.mask, [source[None] for source in sources])
    return [x.lerp(y, mask[0]) for x, y, mask in zip(sources, results, masks, strict=True)]


def _check(
    model: Denoiser, name: str, places: list[int], image: np.ndarray, sigma: np.ndarray | None
) -> None:
    """`image` has NaN in its holes. A `sigma` comes only to a method that takes the sky off."""
    config = model.config
    check_bands(name, config, places, image)
    if sigma is not None:
        check_sigma(name, image, sigma)
    whole = in_all_bands(config, places, image)
    if isinstance(config.source, Stretch):
        # Flat holes count neither as noise nor as sky.
        usual = np.array(config.source.offset, np.float32)[:, None, None]
        whole = whole if sigma is None else whole + (usual - quantile(whole[None], 0.5)[0])
        whole = np.where(np.isnan(whole), usual, whole)
    model.codec.check(name, fill_holes(whole)[0])


def _marked(result: np.ndarray, where: np.ndarray, value: float) -> np.ndarray:
    """The result with this value in every pixel that touches those of the source."""
    if where.any():
        where = where if len(where) == len(result) else where.max(0, keepdims=True)
        spread = F.interpolate(torch.from_numpy(where)[None].float(), result.shape[1:], mode="area")
        np.copyto(result, value, where=spread[0].numpy() > 0)
    return result


@torch.no_grad()
def translate_values(
    model: Denoiser, images: Sequence[np.ndarray], per_pixel: bool = True, **keywords: Any
) -> list[np.ndarray]:
    """Each image is float32 (C, H, W), and may hold NaN. Their plans must have the same sides.

    `per_pixel` says that values are fluxes, not surface brightnesses. An image that cannot be
    translated raises ImageError.
    """
    call, settings = split_keywords(keywords)
    config, codec, names = model.config, model.codec, call.labels(len(images))
    if not images:
        return []
    places = band_places(config, settings.bands)
    on_record = "sigma" in plan_for(model, settings, images[0].shape[1:]).takes
    sides = [result_sides(model, settings, image.shape[1:]) for image in images]
    # A flux is shared among the finer pixels. A paired model has learned that from its pairs.
    shared = per_pixel and not (config.pictures or config.condition_channels)
    for index, (name, image) in enumerate(zip(names, images, strict=True)):
        if len(image) != len(places):
            wanted = "--bands names" if settings.bands else "the model takes"
            raise ImageError(f"{name} has {len(image)} bands, but {wanted} {len(places)}", index)
    stated = noise_maps(settings.sigma, [image.shape for image in images]) if on_record else None
    sources, sigmas, marks = [], [], []
    for index, (name, image) in enumerate(zip(names, images, strict=True)):
        share = np.float32(np.prod(sides[index]) / np.prod(image.shape[1:]) if shared else 1)
        holes, zeros = ~np.isfinite(image), padding_of(image) if on_record else np.zeros(1, bool)
        image = np.where(holes | zeros, np.nan, image / share)
        if stated:
            sigmas.append(np.where(holes | zeros, np.inf, stated[index] / share))
        try:
            if not call.any_range:
                _check(model, name, places, image, sigmas[index] if stated else None)
        except InputError as error:
            raise ImageError(str(error), index) from error
        sources.append(torch.tensor(in_all_bands(config, places, fill_holes(image)[0])))
        marks.append((holes, zeros))
    settings = replace(settings, sigma=sigmas) if stated else settings

    contents = [content_key(config.source.encode(x), config.pictures) for x in sources]
    encoded = [codec.encode(source[None])[0] for source in sources]
    results = [
        codec.decode(x[None], [name])[0, :, :height, :width].cpu()
        for x, name, (height, width) in zip(
            translate_encoded(model, encoded, settings, call, contents), names, sides, strict=True
        )
    ]
    for index, result in enumerate(results):
        if not result.isfinite().all():
            raise ImageError(
                f"{names[index]}: the model's output overflows in physical units: "
                "it is not trained enough",
                index,
            )
    results = _kept(model, settings, sources, results)
    if (config.source_channels, config.source_bands) == (config.channels, config.bands):
        results = [result[places] for result in results]
    return [
        _marked(_marked(x.numpy(), zeros, 0), holes, np.nan)
        for x, (holes, zeros) in zip(results, marks, strict=True)
    ]
