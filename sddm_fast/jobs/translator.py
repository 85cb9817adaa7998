"""From open stacks to results. The command and Python both come through here."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sddm_fast.errors import ImageError, InputError
from sddm_fast.io.find import Source
from sddm_fast.io.images import ReadOptions, Stack
from sddm_fast.jobs.companions import COMPANIONS, Companion
from sddm_fast.jobs.job import Handling
from sddm_fast.models import hardware
from sddm_fast.models.denoiser import Denoiser
from sddm_fast.options import flag_of
from sddm_fast.sampling.energies import as_extractor
from sddm_fast.sampling.settings import make_settings
from sddm_fast.sampling.sources import result_sides, scale_of
from sddm_fast.sampling.telescope import gain_of, source_pixel_scale
from sddm_fast.sampling.translate import plan_for
from sddm_fast.sampling.values import translate_values

_UNDER_AUTOGRAD = 4  # times the memory of a plain call
_FEATURE_BYTES = 32e6  # what --toward's network keeps of a picture, whatever its size
_MOST_BROKEN = 3  # results in a batch, after which the fault is taken to be the model's
_MOST_HELD_VALUES = 2**28  # in a batch's draws


class Kind(NamedTuple):
    """Images of one kind may share a batch."""

    padded: tuple[int, int]  # the sides that the network sees
    per_pixel: bool
    pixel_scale: float  # 0 if not known
    states_noise: bool


@dataclass(slots=True)
class Entry:
    source: Source
    stack: Stack
    kind: Kind
    sides: tuple[int, int]  # the results'
    outline: dict[str, Any]
    partners: dict[str, tuple[Stack, range]]
    missing: list[range] = field(default_factory=list)  # of the stack's images
    digest: str = ""


@dataclass
class Item:
    """One image on its way. It ends with all its draws, or with an error."""

    entry: Entry
    index: int
    image: np.ndarray | None = None
    companions: dict[str, Any] = field(default_factory=dict)
    draws: list[np.ndarray] = field(default_factory=list)
    error: InputError | None = None

    @property
    def name(self) -> str:
        """It may go into the noise's key, so it does not depend on where the files lie."""
        name = self.entry.source.name
        return f"{name}[{self.index}]" if self.entry.stack.count > 1 else name


class Translator:
    def __init__(
        self,
        model: Denoiser,
        chosen: hardware.Hardware,
        handling: Handling,
        settings: dict[str, Any],
    ) -> None:
        self.model, self.hardware, self.handling = model, chosen, handling
        config, given = model.config, dict(settings)
        if not config.pictures and (handling.size or handling.crop):
            raise InputError(
                "--size and --crop are for pictures: physical data keeps its pixel scale"
            )
        if given.get("extractor") is not None:
            given["extractor"] = as_extractor(given["extractor"], chosen.device, chosen.backend)
        self.settings = make_settings(**given, bands=handling.bands or None)
        # Pictures are read at the size that the model enlarges to its own.
        scale = scale_of(model, self.settings) if config.pictures else 1
        self.options = ReadOptions(
            len(handling.bands) or config.source_channels,
            config.pictures,
            max(int((handling.size or config.size) / scale), 1),
            handling.crop,
            handling.key,
            handling.layout,
            handling.bands or config.source_bands,
        )
        self.companions = {
            kind: Companion(kind, given[kind], self.options)
            for kind in COMPANIONS
            if given.get(kind) is not None
        }
        changed = config.source_channels != config.channels or config.source_bands != config.bands
        self.other_bands = config.bands if changed else None
        self.bands = config.bands if changed else self.options.bands  # the results'
        self.channels = config.channels if changed else self.options.channels or 1
        self._plans: dict[tuple, tuple] = {}

    def enter(self, source: Source, stack: Stack, first: int = 0, total: int = 0) -> Entry:
        """Plans a stack. In Python it holds the images from `first` on, of the call's `total`."""
        physical = not self.model.config.pictures
        scale = self.settings.pixel_scale or (physical and stack.pixel_scale) or 0
        # Cutouts of one survey differ in the last digits, and should share batches.
        scale = self.settings.pixel_scale or float(f"{scale:.4g}")
        if (stack.shape, scale) not in self._plans:
            settings = replace(self.settings, pixel_scale=scale or None)
            method = plan_for(self.model, settings, stack.shape[1:])
            sides = result_sides(self.model, settings, stack.shape[1:])
            plan = method.sides, sides, method.outline(), "sigma" in method.takes
            self._plans[stack.shape, scale] = plan
        padded, sides, outline, takes_noise = self._plans[stack.shape, scale]
        needed = 12 * self.handling.samples * self.channels * math.prod(sides)
        if needed > _MOST_HELD_VALUES and needed > hardware.free_memory(
            hardware.find_device("cpu")
        ):
            raise InputError(
                f"its results, of {sides[1]}x{sides[0]} px, need {needed / 2**30:.0f} GiB of "
                "memory: cut it into smaller fields, or lower --samples"
            )
        if stack.states_noise and not takes_noise:
            stack.notes += (f"{stack.paths[0]}: this method does not use its noise map",)
        noise = stack.states_noise and takes_noise and "sigma" not in self.companions
        place = range(first, first + stack.count)
        partners = {
            kind: companion.partner(source, stack, place, total or stack.count)
            for kind, companion in self.companions.items()
        }
        kind = Kind(tuple(padded), stack.per_pixel, scale, noise)
        entry = Entry(source, stack, kind, sides, outline, partners)
        self._check_psfs(entry)
        return entry

    def pixel_budget(self) -> int:
        """How many of the network's pixels a batch may hold."""
        extractor = self.settings.extractor
        memory = self.model.bytes_per_pixel
        if self.settings.toward is not None:
            memory = _UNDER_AUTOGRAD * memory + _FEATURE_BYTES / self.model.config.size**2
        memory += _UNDER_AUTOGRAD * extractor.bytes_per_pixel if extractor else 0
        held = _MOST_HELD_VALUES // (self.channels * self.handling.samples)
        return min(self.hardware.pixel_budget(memory), held) // self.model.codec.zoom**2

    def units(self, per_pixel: bool) -> tuple[float, float]:
        """A factor for the model's results, and then their units over the source's.

        Only a paired model changes units. One that learned to share fluxes among finer pixels does
        so to a surface brightness too, which the factor undoes.
        """
        c = self.model.config
        if c.pictures or not c.condition_channels:
            return 1.0, 1.0
        if self.other_bands is not None:
            return 1.0, math.nan  # not known
        area = c.scale**2
        gain = float(max(area / gain_of(c), key=lambda band: abs(band - 1)))
        if per_pixel:
            return 1.0, gain
        return (area, gain) if 0.8 < gain < 1.25 else (1.0, gain / area)

    def pixel_scales(self, entry: Entry) -> tuple[float | None, float | None]:
        """The source's and the results', in arcseconds, as far as they are known."""
        settings = replace(self.settings, pixel_scale=entry.kind.pixel_scale or None)
        source = source_pixel_scale(self.model.config, settings)
        return source, source and source / scale_of(self.model, settings)

    def _check_psfs(self, entry: Entry) -> None:
        for kind, wanted in zip(("psf", "target_psf"), self.pixel_scales(entry), strict=True):
            psf = entry.partners[kind][0] if kind in entry.partners else None
            if psf and psf.pixel_scale and wanted and abs(psf.pixel_scale / wanted - 1) > 0.05:
                raise InputError(
                    f"{psf.paths[0]} has pixels of {psf.pixel_scale:.3g} arcseconds, and "
                    f"{flag_of(kind)} needs {wanted:.3g}: resample it, or give the seeing"
                )

    def load(self, entry: Entry, span: range) -> list[Item]:
        items = [Item(entry, index) for index in span]
        for item in items:
            try:
                item.image = entry.stack.read(item.index)
                for kind, (partner, indices) in entry.partners.items():
                    index = indices[item.index % len(indices)]
                    item.companions[kind] = self.companions[kind].read(partner, index, entry.sides)
                if entry.kind.states_noise:
                    item.companions["sigma"] = entry.stack.sigma(item.index)
            except InputError as error:
                item.error = error
        return items

    def translate(
        self,
        items: list[Item],
        advance: Callable[[float], object],
        keys: Callable[[Item], Any] | None = None,
        draw: int = 0,
        **call: Any,
    ) -> None:
        """Gives a batch's items their draws. One that fails gets its error, and the rest go on."""
        handling, kind = self.handling, items[0].entry.kind
        shared = self.settings.given() | {"pixel_scale": kind.pixel_scale or None} | call
        steps = broken = 0

        def step(share: float) -> None:
            nonlocal steps
            steps += 1
            advance(share * len(sound) / handling.samples)

        while (sound := [item for item in items if item.error is None]) and (
            (done := len(sound[0].draws)) < handling.samples
        ):
            images: list[Any] = [item.image for item in sound]
            own = {name: [item.companions[name] for item in sound] for name in sound[0].companions}
            try:
                results = translate_values(
                    self.model,
                    images,
                    kind.per_pixel,
                    seed=handling.seed,
                    keys=keys and list(map(keys, sound)),
                    names=[item.name for item in sound],
                    draw=draw + done,
                    any_range=handling.any_range,
                    on_step=step,
                    **shared | own,
                )
            except ImageError as error:
                item = sound[error.index]
                label = item.entry.stack.label(item.index)
                cause = str(error).removeprefix(item.name)
                item.error = InputError(label + (f": {cause}" if cause == str(error) else cause))
                broken, steps = broken + bool(steps), 0
                if broken == _MOST_BROKEN:
                    raise item.error from error
                continue
            steps = 0
            factor = self.units(kind.per_pixel)[0]
            for item, result in zip(sound, results, strict=True):
                item.draws.append(result if factor == 1 else result * factor)
