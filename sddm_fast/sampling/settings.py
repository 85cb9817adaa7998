"""What a user may set, as an option of `sample` or a keyword of `translate`.

None leaves it to the method, which follows the model and the resolution.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from sddm_fast.errors import InputError
from sddm_fast.options import check_options, numbers, option

ENERGIES = ("feature", "realism", "faithfulness")
STEER, TEXT, SKY = "Steering", "Stable Diffusion", "Survey data"
STEPS, GUIDE, HARDWARE = "Steps", "Guidance", "Hardware"


def _grid(text: str) -> tuple[int, int]:
    rows, _, columns = text.replace(",", "x").partition("x")
    return int(rows), int(columns or rows)


def _energies(names: list[str]) -> list[str]:
    return [name for name in names if name != "none"]


def _clip(text: str) -> tuple[float, ...] | bool:
    return text != "none" and numbers(text)


@dataclass(frozen=True)
class Settings:
    method: str = option("sddm (the default), sdedit, ilvr, egsde or plain.", None, "sddm")
    preset: str | None = option("paper: the published algorithm and settings.", choices=("paper",))

    strength: float | None = option(
        "From 0 (the source) to 1 (keeps least of it).", STEER, least=0, most=1
    )
    toward: Any = option("A folder of examples of what to become.", STEER, parse=str)
    away: Any = option("A folder of examples of what to leave.", STEER, parse=str)
    mask: Any = option(
        "White may change, black stays. A file, or a folder paired by name.", STEER, parse=str
    )
    same_noise: bool = option("One noise for all inputs, for video frames.", STEER, False)

    prompt: str | None = option("What the result should show.", TEXT)
    negative_prompt: str | None = option("What it should not.", TEXT)
    guidance_scale: float | None = option("The prompt's weight (7.5).", TEXT, least=0, most=100)

    pixel_scale: float | None = option(
        "The source's, in arcseconds; by default its WCS's, else the model's.", SKY, positive=True
    )
    seeing: float | Sequence[float] | None = option(
        "The source's FWHM in arcseconds: one, or one a band.", SKY, parse=numbers, positive=True
    )
    psf: Any = option("The source's PSF instead: a file, or a folder by name.", SKY, parse=str)
    target_seeing: float | Sequence[float] | None = option(
        "The result's FWHM; by default the model's.", SKY, parse=numbers, positive=True
    )
    target_psf: Any = option("The result's PSF instead.", SKY, parse=str)
    sigma: Any = option("The source's noise a pixel; by default measured.", SKY, parse=str)
    bands: Sequence[str] | None = None  # the job's option, since it also joins files
    scale: int | None = option(
        "Upsample by this; by default the model's factor.", SKY, least=1, most=64
    )

    # Times are shares of the model's T.
    steps: int | None = option("Timesteps visited.", STEPS, least=3)
    timesteps: Sequence[int] | None = None
    t0: float | None = option(
        "Where guidance ends, from 0 to 1. Lower is more faithful.", STEPS, least=0, most=1
    )
    start: float | None = option("The first timestep, from 0 to 1.", STEPS, least=0, most=1)
    spacing: float | None = option(
        "Above 1, steps crowd towards the end.", STEPS, least=0.02, most=50
    )
    eta: float | None = option("From 0 (DDIM) to 1 (DDPM).", STEPS, least=0, most=1)
    variance: str | None = option(
        "small, large or learned.", STEPS, choices=("small", "large", "learned")
    )
    order: int | None = option("1 or 2.", STEPS, choices=(1, 2))
    clip: Any = option(
        "LOW,HIGH in the model's range, or none; by default the model's.", STEPS, parse=_clip
    )

    manifold: str | None = option(
        "moments, means, lowpass, instrument or none.",
        GUIDE,
        choices=("moments", "means", "lowpass", "instrument", "none"),
    )
    grid: int | tuple[int, int] | None = option(
        "Blocks a side, or ROWSxCOLUMNS.", GUIDE, parse=_grid
    )
    policy: int | None = option(
        "Refine 1: never, 2: every guided step, 3: the last.", GUIDE, choices=(1, 2, 3)
    )
    refinements: int | None = option("Rounds, where the policy refines.", GUIDE, least=0, most=1000)
    combination: str = option("min-norm or sum.", GUIDE, "min-norm", choices=("min-norm", "sum"))
    step_size: float = option("The paper's λ (1).", GUIDE, 1.0, positive=True)
    lambda1: float | Sequence[float] = option(
        "The paper's λ₁ (25). Larger weakens the energies.", GUIDE, 25.0, parse=float, positive=True
    )
    energies: Sequence[str | Callable] | None = option(
        "feature, realism, faithfulness or none; repeatable.",
        GUIDE,
        parse=_energies,
        repeated=True,
        flag="--energy",
    )
    extractor: Any = option("The domain classifier for the realism energy.", GUIDE, parse=str)
    filters: Any = option("An .npz of filters and bias for the feature energy.", GUIDE, parse=str)
    lowpass: int = option("Pixels that the low-pass filter keeps (8).", GUIDE, 8, least=1)

    precision: str | None = option(
        "The network's: float32, bfloat16 or float16.",
        HARDWARE,
        choices=("float32", "bfloat16", "float16"),
    )
    tile: int | None = option("The largest side that the network sees at once.", HARDWARE, least=16)

    def __post_init__(self) -> None:
        check_options(self, str)
        if isinstance(self.energies, str) or callable(self.energies):
            raise InputError("energies must be a list")
        for energy in self.energies or ():
            if not callable(energy) and energy not in ENERGIES:
                raise InputError(
                    f"an energy is a function or one of {', '.join(ENERGIES)}, not {energy!r}"
                )
        pair = isinstance(self.clip, Sequence) and len(self.clip) == 2
        if self.clip not in (None, False) and not (
            pair and -math.inf < self.clip[0] < self.clip[1]
        ):
            raise InputError(f"clip must be a low and a high value, or none, not {self.clip!r}")

    def lambdas(self, count: int) -> list[float]:
        return list(self.lambda1) if isinstance(self.lambda1, Sequence) else [self.lambda1] * count

    def given(self) -> dict[str, Any]:
        """The keywords that make these settings."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value is not field.default}


def make_settings(**given: Any) -> Settings:
    if unknown := set(given) - {field.name for field in fields(Settings)}:
        raise InputError(f"there is no setting called {', '.join(sorted(unknown))}")
    if given.get("clip", ()) is None:  # as in the ops, this says not to clip
        given["clip"] = False
    return Settings(**{name: value for name, value in given.items() if value is not None})
