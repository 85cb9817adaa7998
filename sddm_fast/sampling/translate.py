"""A translation in the model's range. values.py wraps it for the user's own units."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from sddm_fast import ops
from sddm_fast.errors import ImageError, InputError
from sddm_fast.models import hardware
from sddm_fast.models.denoiser import Denoiser, Prompt
from sddm_fast.models.loading import as_model
from sddm_fast.ops import checks
from sddm_fast.sampling.batch import Batch
from sddm_fast.sampling.methods import Method, make_method
from sddm_fast.sampling.settings import Settings, make_settings
from sddm_fast.sampling.sources import enlarged, masks_for, padded, result_sides, stacked
from sddm_fast.sampling.tiles import default_tile, tiled
from sddm_fast.sampling.trace import Trace
from sddm_fast.transfer import to_device


@dataclass(frozen=True)
class Call:
    """What `translate` takes beside the images and the settings."""

    seed: int = 0
    keys: Sequence[str | int] | None = None  # name each image's noise; by default its pixels do
    names: Sequence[str] | None = None  # for messages
    draw: int = 0
    any_range: bool = False
    backend: str | None = None  # for the sampler's ops; by default the model's
    trace: Trace | None = None
    on_step: Callable[[float], object] | None = None  # gets each network call's share of the work

    def labels(self, count: int) -> Sequence[str]:
        for what, given in (("key", self.keys), ("name", self.names)):
            if given is not None and len(given) != count:
                raise InputError(f"give one {what} per image, not {len(given)} for {count}")
        if not isinstance(self.seed, Integral) or not isinstance(self.draw, Integral):
            raise InputError(f"seed and draw must be whole numbers, not {self.seed}, {self.draw}")
        return self.names or [f"image {index}" for index in range(count)]


def split_keywords(keywords: dict[str, Any]) -> tuple[Call, Settings]:
    own = {field.name for field in fields(Call)}
    call = Call(**{k: v for k, v in keywords.items() if k in own})
    return call, make_settings(**{k: v for k, v in keywords.items() if k not in own})


def plan_for(model: Denoiser, settings: Settings, sides: Sequence[int]) -> Method:
    """The method for sources of this height and width, in the user's pixels.

    Sources may share a batch when their methods have the same `sides`.
    """
    zoom = model.codec.zoom
    return _method(model, settings, [-(-side // zoom) for side in sides])


def _method(model: Denoiser, settings: Settings, sides: Sequence[int]) -> Method:
    if not model.denoises:
        raise InputError("this is a feature extractor: pass it as --extractor, beside a model")
    return make_method(
        settings, model, padded(result_sides(model, settings, sides), model.multiple)
    )


def content_key(x: Tensor, pictures: bool) -> str:
    """Names a normalised image by its pixels. Eight bits of a picture survive any lossless file."""
    x = x.detach().cpu().float()
    values = ((x + 1) * 127.5).round() if pictures else x
    digest = hashlib.sha256((values + 0.0).contiguous().numpy().data)  # adding 0 turns -0 into 0
    return f"{tuple(x.shape)}{digest.hexdigest()}"


@torch.inference_mode(False)  # energies need autograd, whatever mode the caller is in
@torch.no_grad()
def translate_encoded(
    model: Denoiser, images: Sequence[Tensor], s: Settings, call: Call, contents: Sequence[str]
) -> list[Tensor]:
    """Each image is (C, h, w), finite and checked, with its `content_key` in `contents`."""
    method, names = _method(model, s, images[0].shape[1:]), call.labels(len(images))
    chosen = hardware.choose(model.device or images[0].device, call.backend or model.backend)
    sources = [enlarged(model, s, to_device(x.float(), chosen.device)[None]) for x in images]
    masks = None if s.mask is None else masks_for(s.mask, sources)
    keys = call.keys
    if keys is None and s.same_noise:
        keys = [""] * len(images)
    elif keys is None:
        # Blank sources, given for their size alone, must still get different results.
        keys = contents if method.reads_source else [*map(str.__add__, contents, names)]
    source, precision = stacked(sources, model.multiple, chosen.device), s.precision
    precision = precision or model.default_precision(chosen)
    prompt = Prompt(s.prompt, s.negative_prompt, s.guidance_scale)
    tile = s.tile // model.codec.zoom if s.tile else default_tile(model)

    with ExitStack() as held:
        denoise = held.enter_context(model.running(chosen, precision, prompt))
        batch = Batch(
            source=source,
            originals=[image.cpu().float() for image in images],
            mask=None if masks is None else stacked(masks, model.multiple, chosen.device),
            channels=model.channels,
            keys=to_device(ops.philox_keys(call.seed, keys, call.draw), chosen.device),
            draw=call.draw,
            hardware=chosen,
            precision=precision,
            network=tiled(denoise, model, source, tile),
            held=held,
        )
        x = source if s.strength == 0 else method.run(batch, call.on_step)

    for index in (~(batch.finite & x.sum((1, 2, 3)).isfinite())).cpu().nonzero().flatten().tolist():
        raise ImageError(
            f"{names[index]}: the network or an energy gave non-finite values: check the weights "
            "and the inputs' range, or use precision float32",
            index,
        )
    if call.trace is not None:
        for visit, statistics in batch.statistics:
            call.trace.add(visit, statistics)
    x = x if batch.mask is None else source.lerp(x, batch.mask)
    return [one[:, : like.shape[2], : like.shape[3]] for one, like in zip(x, sources, strict=True)]


def translate(
    model: Any,
    images: Tensor,
    method: str = "sddm",
    seed: int = 0,
    keys: Sequence[str | int] | None = None,
    **keywords: Any,
) -> Tensor:
    """Translates (B, C, H, W) tensors in the model's range. `Call` and `Settings` list the rest."""
    checks.images("images", images)
    model = as_model(model, images)
    call, settings = split_keywords(keywords | {"method": method, "seed": seed, "keys": keys})
    wanted = model.config.condition_channels or model.channels
    if images.shape[1] != wanted:
        raise InputError(f"the model takes {wanted} channels in its range, not {images.shape[1]}")
    on_host = images.detach().cpu()
    if not on_host.isfinite().all():
        raise InputError("the images hold NaN or infinite values: fill them first")
    names = call.labels(len(images))
    if not call.any_range and settings.clip is None:  # one's own clip states one's own range
        for name, image in zip(names, on_host, strict=True):
            model.codec.check_encoded(name, image)
    if not len(images):
        return images.new_empty(
            (0, model.channels, *result_sides(model, settings, images.shape[2:]))
        )
    contents = [content_key(image, model.config.pictures) for image in on_host]
    results = translate_encoded(model, images.detach().unbind(), settings, call, contents)
    return torch.stack(results).to(images)
