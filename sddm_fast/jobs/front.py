"""sddm_fast.translate"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from sddm_fast.errors import ImageError, InputError
from sddm_fast.io.arrays import Array, joined
from sddm_fast.io.find import Source
from sddm_fast.io.images import ReadOptions, Stack
from sddm_fast.io.pictures import Picture
from sddm_fast.io.terminal import progress_bar
from sddm_fast.jobs.batches import loaded, make_batches
from sddm_fast.jobs.companions import COMPANIONS, Companion, held
from sddm_fast.jobs.job import Handling
from sddm_fast.jobs.translator import Entry, Item, Translator
from sddm_fast.models import hardware
from sddm_fast.models.denoiser import Denoiser
from sddm_fast.models.loading import as_model, load_model
from sddm_fast.options import comma_list
from sddm_fast.sampling.translate import Call
from sddm_fast.sampling.translate import translate as translate_tensors


def translate(
    model: Any,
    images: Any,
    method: str = "sddm",
    seed: int = 0,
    keys: Sequence[str | int] | None = None,
    *,
    progress: bool = False,
    **keywords: Any,
) -> Any:
    """Translates a PIL image, a NumPy image or stack, a list of those, or a (B, C, H, W) tensor.

    The result is of the same kind. Pictures and arrays are in their own units and layouts, and are
    treated as `sample` treats files; a tensor is in the model's range. The keywords are the options
    of `sample`. With `samples`, each result becomes a list of pictures or a stack of draws.
    """
    if isinstance(model, str | Path):
        model = load_model(model, "auto", keywords.get("backend") or "auto")
    if isinstance(keywords.get("bands"), str):
        keywords["bands"] = comma_list(keywords["bands"])
    on_step = keywords.pop("on_step", None)
    with progress_bar("translating", 1, shown=progress, anywhere=True) as bar:

        def advance(share: float) -> None:
            bar(share)
            if on_step:
                on_step(share)

        keywords |= {"method": method, "seed": seed, "keys": keys}
        if torch.is_tensor(images):
            keywords |= _companions_of_tensor(images, keywords)
            return translate_tensors(model, images, on_step=advance, **keywords)
        if not isinstance(images, list | tuple):
            return _translate_list(model, [images], advance, keywords)[0]
        return _translate_list(model, images, advance, keywords) if images else []


def _companions_of_tensor(images: torch.Tensor, keywords: dict[str, Any]) -> dict[str, Any]:
    """Those that are files or pictures, as arrays."""
    arrays = {}
    for kind in COMPANIONS:
        if isinstance(keywords.get(kind), str | Path | Image.Image) and images.ndim == 4:
            companion = Companion(kind, keywords[kind], ReadOptions(images.shape[1]))
            if (shared := companion.shared) is None:
                raise InputError(f"tensors have no names: {kind} must be one file, not a folder")
            sides = shared.shape[1], shared.shape[2]
            arrays[kind] = [companion.read(shared, n, sides) for n in range(shared.count)]
    return arrays


def _opened(position: int, value: Any, options: ReadOptions) -> tuple[Source, Stack]:
    if not isinstance(value, Image.Image | np.ndarray):
        raise InputError(
            "images must be a PIL image, a NumPy array, a list of those, or one tensor, "
            f"not {type(value).__name__}"
        )
    file = Path(str(getattr(value, "filename", None) or ""))
    stack = held(str(file) if file.name else f"image {position}", value, options)
    return Source(stack.paths, (stack.paths[0].stem,)), stack


def _translate_list(
    model: Any, values: Sequence[Any], advance: Callable[[float], None], keywords: dict[str, Any]
) -> list[Any]:
    def taken(kind: Any) -> dict[str, Any]:
        given = {f.name: keywords.pop(f.name) for f in fields(kind) if f.name in keywords}
        return {name: value for name, value in given.items() if value is not None}

    handling, call = Handling(**taken(Handling)), taken(Call)
    shape: tuple[int, ...] = ()
    if not (isinstance(model, Denoiser) or hasattr(model, "unet")):
        # A bare network is taken to fit the first picture.
        options = ReadOptions(None, True, handling.size, handling.crop, layout=handling.layout)
        shape = _opened(0, values[0], options)[1].shape
    model = as_model(model, torch.empty(0, *shape))
    chosen = hardware.choose(model.device or "cpu", call.get("backend") or model.backend)
    translator = Translator(model, chosen, handling, keywords)

    uses = Counter(map(id, values))
    for value in values:
        if isinstance(value, Image.Image) and uses[id(value)] > 1:
            value.load()  # now, and not by two readers at once
    opened = [_opened(n, value, translator.options) for n, value in enumerate(values)]
    *starts, total = np.cumsum([0, *(stack.count for _, stack in opened)]).tolist()
    Call(keys=(keys := call.pop("keys", None)), names=call.pop("names", None)).labels(total)
    entries = [translator.enter(*one, n, total) for one, n in zip(opened, starts, strict=True)]
    firsts = {id(entry): start for entry, start in zip(entries, starts, strict=True)}
    for entry in entries:
        entry.missing = [range(entry.stack.count)]

    def place(item: Item) -> int:
        return firsts[id(item.entry)] + item.index

    key_of = None if keys is None else lambda item: keys[place(item)]
    draws: list[Any] = [None] * total
    batches = make_batches(entries, translator.pixel_budget(), handling.batch_size)
    with closing(loaded(translator, batches)) as reader:
        for items in reader:
            translator.translate(items, lambda count: advance(count / total), key_of, **call)
            for item in items:
                if item.error:
                    raise ImageError(str(item.error), place(item)) from item.error
                draws[place(item)] = item.draws
    return [
        _like(value, entry, draws[start : start + entry.stack.count])
        for value, entry, start in zip(values, entries, starts, strict=True)
    ]


def _like(value: Any, entry: Entry, draws: list[list[np.ndarray]]) -> Any:
    """`draws` are by image, then by draw."""
    stack, results = entry.stack, list[Any]()
    for images in zip(*draws, strict=True):
        if isinstance(stack, Picture):
            results.append(stack.as_picture(images[0]))
        else:
            assert isinstance(stack, Array)
            array = joined(*stack.arranged(images)[1:])
            results.append(Image.fromarray(array) if isinstance(value, Image.Image) else array)
    if len(results) == 1:
        return results[0]
    return results if isinstance(value, Image.Image) else np.stack(results)
