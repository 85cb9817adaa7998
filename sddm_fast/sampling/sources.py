"""From sources in the model's range to the size that the network works at."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sddm_fast.errors import InputError
from sddm_fast.io.normalise import upsample
from sddm_fast.models.denoiser import Denoiser
from sddm_fast.models.unet import pad_to_multiple
from sddm_fast.sampling.settings import Settings
from sddm_fast.transfer import to_device

_SAME_SCALE = 0.02  # pixel scales this close are taken as one
_RATIOS = (0.25, 16)


def scale_of(model: Denoiser, settings: Settings) -> float:
    """How many times finer the result's pixels are than the source's."""
    config, given = model.config, settings.pixel_scale
    if config.condition_channels:
        if settings.scale not in (None, config.scale):
            raise InputError(
                f"this paired model was trained at scale {config.scale:g}, not {settings.scale}"
            )
        known = config.source_pixel_scale
        if given and known and abs(given / known - 1) > _SAME_SCALE:
            raise InputError(
                f"its pixel scale is {given:g} arcseconds, but this paired model takes only "
                f"{known:g}: use an unpaired model, or correct it with --pixel-scale"
            )
        return config.scale
    if settings.scale or not (given and config.pixel_scale):
        return settings.scale or config.scale
    ratio = given / config.pixel_scale
    if not _RATIOS[0] <= ratio <= _RATIOS[1]:
        raise InputError(
            f"its pixel scale, {given:g} arcseconds, is too far from the model's "
            f"{config.pixel_scale:g}: correct it with --pixel-scale"
        )
    return round(ratio) if abs(round(ratio) / ratio - 1) < _SAME_SCALE else ratio


def result_sides(model: Denoiser, settings: Settings, sides: Sequence[int]) -> tuple[int, int]:
    height, width = (max(round(side * scale_of(model, settings)), 1) for side in sides)
    return height, width


def padded(sides: Sequence[int], multiple: int) -> tuple[int, int]:
    height, width = (-(-side // multiple) * multiple for side in sides)
    return height, width


def enlarged(model: Denoiser, settings: Settings, source: Tensor) -> Tensor:
    """(1, C, h, w) at the result's size. Interpolation is in the source's own units."""
    scale, units = scale_of(model, settings), model.config.source
    if scale == 1:
        return source
    return units.encode(upsample(units.decode(source), scale))


def stacked(images: Sequence[Tensor], multiple: int, device: torch.device) -> Tensor:
    """Images (1, C, H, W) as one batch. Their sides may differ, if they pad to the same."""
    images = [pad_to_multiple(image, multiple) for image in images]
    if len({image.shape for image in images}) > 1:
        raise InputError("images of different padded sizes cannot share a batch")
    return to_device(torch.cat(images), device).contiguous()


def masks_for(given: Any, sources: Sequence[Tensor]) -> list[Tensor]:
    """One (1, 1, H, W) mask per source, of its size; one mask may serve them all."""
    if isinstance(given, list | tuple):
        masks = [torch.as_tensor(mask) for mask in given]
    else:
        whole = torch.as_tensor(given)
        masks = [whole] if whole.ndim == 2 else list(whole)
    if len(masks) not in (1, len(sources)) or any(m.shape[:-2].numel() != 1 for m in masks):
        raise InputError("give one mask, or one per image, each of a single channel")
    masks = [mask.float().reshape(1, 1, *mask.shape[-2:]) for mask in masks]
    if not all(((mask >= 0) & (mask <= 1)).all() for mask in masks):
        raise InputError("a mask's values must run from 0 to 1")
    return [
        F.interpolate(mask, source.shape[2:], mode="area").to(source.device)
        for mask, source in zip(masks * len(sources), sources, strict=False)
    ]
