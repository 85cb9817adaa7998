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
from sddm_fast.models.config import Domain
from sddm_fast.models.denoiser import Denoiser
from sddm_fast.sampling.settings import Settings
from sddm_fast.sampling.sources import enlarged, masks_for, result_sides, scale_of
from sddm_fast.sampling.telescope import noise_maps
from sddm_fast.sampling.translate import content_key, plan_for, split_keywords, translate_encoded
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
    if s.strength == 0:
        return list(sources)
    masks = masks_for(s.mask, [source[None] for source in sources])
    return [x.lerp(y, mask[0]) for x, y, mask in zip(sources, results, masks, strict=True)]


def _on_usual_sky(domain: Domain, image: np.ndarray) -> np.ndarray:
    """Roughly: for the range check of a method that takes the sky off."""
    assert isinstance(domain.source, Stretch)
    sky = np.median(image[:, ::4, ::4], (1, 2))
    return image + (domain.source.offset - sky).astype(np.float32)[:, None, None]


def _with_holes(result: np.ndarray, holes: np.ndarray) -> np.ndarray:
    if holes.any():
        holes = holes if len(holes) == len(result) else holes.max(0, keepdims=True)
        spread = F.interpolate(torch.from_numpy(holes)[None].float(), result.shape[1:], mode="area")
        np.copyto(result, np.nan, where=spread[0].numpy() > 0)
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
    shares = [
        np.float32(np.prod(result) / np.prod(image.shape[1:]) if shared else 1)
        for image, result in zip(images, sides, strict=True)
    ]
    sources, holes = [], []
    for index, (name, image, share) in enumerate(zip(names, images, shares, strict=True)):
        try:
            if len(image) != len(places):
                raise InputError(
                    f"{name} has {len(image)} bands, but "
                    + ("--bands names" if settings.bands else "the model takes")
                    + f" {len(places)}"
                )
            filled, missing = fill_holes(image / share if shared else image)
            whole = in_all_bands(config, places, filled)
            if not call.any_range:
                check_bands(name, config, places, np.where(missing, np.nan, filled))
                codec.check(name, _on_usual_sky(config, whole) if on_record else whole)
        except InputError as error:
            raise ImageError(str(error), index) from error
        sources.append(torch.tensor(whole))
        holes.append(missing)
    if on_record:
        maps = zip(noise_maps(settings.sigma, [x.shape for x in holes]), shares, holes, strict=True)
        settings = replace(settings, sigma=[np.where(at, np.inf, x / n) for x, n, at in maps])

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
    return [_with_holes(x.numpy(), missing) for x, missing in zip(results, holes, strict=True)]
