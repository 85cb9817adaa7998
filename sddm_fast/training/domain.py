"""What a model is told of its data, once: sizes, units, pixel scales and telescopes."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from sddm_fast.errors import InputError
from sddm_fast.io.normalise import Stretch, fill_holes, fit_source_stretch, fit_stretch
from sddm_fast.models.config import Domain
from sddm_fast.training.alignment import SAME_SCALE, grids_of
from sddm_fast.training.examples import SOURCE, TARGET, Examples
from sddm_fast.training.options import TrainOptions

_FIT_IMAGES, _FIT_SIDE = 256, 128  # what the normalisation is fitted on
_INSTRUMENT_SIDE = 1024  # a few fields give this much in all, so as to hold some stars


def _spread(examples: Examples, count: int) -> list[int]:
    usable = examples.usable()
    return usable[np.unique(np.linspace(0, len(usable) - 1, count).astype(int))].tolist()


def middle(examples: Examples, index: int, side: int, role: int = TARGET) -> np.ndarray:
    """`side` counts the source's pixels."""
    scale = examples.scale if role == TARGET else 1
    sides = examples.locate(index, role)[0].shape[1:]
    starts = (max(n // scale - side, 0) // 2 * scale for n in sides)
    rows, columns = (slice(start, start + side * scale) for start in starts)
    return examples.read(index, role, (rows, columns))


def middle_pair(examples: Examples, index: int, side: int) -> tuple[np.ndarray, np.ndarray] | None:
    """A target and its source over one footprint, the source in its own pixels."""
    if not examples.moved:
        return middle(examples, index, side), middle(examples, index, side, SOURCE)
    from sddm_fast.io.grids import reprojected

    fine, coarse = grids_of(examples, index)  # type: ignore[misc]
    if not (window := coarse.covered_middle(fine, side)):
        return None
    onto = coarse.part(window, coarse.pixel_scale / fine.pixel_scale)
    target = reprojected(*examples.original(index, TARGET), fine, onto)
    source, inside = examples.original(index, SOURCE)
    return target * np.float32(onto.pixel_scale / fine.pixel_scale) ** 2, source.read(
        inside, window
    )


def _pairs(examples: Examples, side: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    found = (middle_pair(examples, index, side) for index in _spread(examples, _FIT_IMAGES))
    pairs = [pair for pair in found if pair and all(np.isfinite(x).any() for x in pair)]
    if not pairs:
        raise InputError(f"the pairs in {examples.path} share too little sky in their middles")
    return [target for target, _ in pairs], [source for _, source in pairs]


def _targets(examples: Examples, side: int) -> list[np.ndarray]:
    indices = _spread(examples, _FIT_IMAGES)
    middles = (middle(examples, index, side) for index in indices)
    return [x for x in middles if np.isfinite(x).any()] or [examples.read(indices[0])]


def _filled(images: list[np.ndarray]) -> list[np.ndarray]:
    return [fill_holes(image)[0] for image in images]


def target_units(examples: Examples) -> Stretch:
    return fit_stretch(_filled(_targets(examples, _FIT_SIDE)))


def source_units(examples: Examples, target: Stretch) -> Stretch:
    targets, sources = _pairs(examples, _FIT_SIDE)
    return fit_source_stretch(_filled(sources), _filled(targets), target)


def _pixel_scale(examples: Examples, role: int, notes: list[str]) -> float | None:
    stacks = {examples.original(index, role)[0] for index in _spread(examples, 32)}
    scales = []
    for stack in stacks:
        with suppress(InputError):  # a WCS that cannot be read gives no scale
            scales += [stack.pixel_scale] if stack.pixel_scale else []
    if not scales:
        return None
    usual = float(np.percentile(scales, 50, method="nearest"))
    if max(scales) > (1 + 2 * SAME_SCALE) * min(scales):
        notes.append(
            f"The pixels run from {min(scales):.3g}″ to {max(scales):.3g}″, and the model takes "
            f"all as {usual:.3g}″: put the images on one scale first"
        )
    return usual


def _scales(examples: Examples, notes: list[str]) -> dict[str, Any]:
    """The domain's fields for the sizes of pixels, as far as the data tells them."""
    target, scale = _pixel_scale(examples, TARGET, notes), float(examples.scale)
    if not examples.paired:
        return {"pixel_scale": target} if target else {}
    source = _pixel_scale(examples, SOURCE, notes)
    if target and source and examples.moved:
        scale = source / target
        notes.append(
            f"The sources ({source:.4g}″) are reprojected onto the targets ({target:.4g}″)"
        )
    found: dict[str, Any] = {"scale": round(scale) if abs(scale - round(scale)) < 1e-3 else scale}
    if source := source or (target and target * scale):
        found |= {"pixel_scale": target or source / scale, "source_pixel_scale": source}
    return found


def fit_domain(
    o: TrainOptions, examples: Examples, init: Domain | None, notes: list[str]
) -> Domain:
    """A fine-tuned model keeps the units, and the size that its defaults follow."""
    target = examples.stacks()[0]
    if init is None:
        domain = Domain(target.shape[0], min(examples.side, _FIT_SIDE))
        if not target.pictures:
            stretch = target_units(examples)
            domain = replace(domain, clip=None, target=stretch, source=stretch)
    else:
        domain = init
    domain = replace(
        domain,
        size=examples.side if target.pictures else domain.size,
        bands=o.bands or domain.bands,
        **{"scale": o.scale or domain.scale} | _scales(examples, notes),
    )
    channels = examples.stacks(SOURCE)[0].shape[0] if examples.paired else 0
    if init and init.condition_channels:
        if channels != init.condition_channels or abs(domain.scale / init.scale - 1) > SAME_SCALE:
            raise InputError(
                f"{o.init} is a paired model: give --condition with its bands and scale"
            )
    elif channels:
        domain = replace(domain, condition_channels=channels)
        if isinstance(domain.target, Stretch):
            domain = replace(domain, source=source_units(examples, domain.target))
    return _with_bands(o, domain)


def _with_bands(o: TrainOptions, domain: Domain) -> Domain:
    if domain.bands and len(domain.bands) != domain.channels:
        hint = "; --condition-bands names the sources'" * bool(domain.condition_channels)
        raise InputError(
            f"--bands names {len(domain.bands)} bands, but the targets have {domain.channels}{hint}"
        )
    if o.condition_bands and o.condition_bands != domain.bands:
        domain = replace(domain, condition_bands=o.condition_bands)
    if domain.source_bands and len(domain.source_bands) != domain.source_channels:
        raise InputError(
            f"the sources have {domain.source_channels} bands: name them with --condition-bands"
        )
    return domain
