"""What a user may set. None means "follow the model and the resolution"; plan.py fills those in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from sddm_fast.errors import InputError

CHOICES: dict[str, tuple] = {
    "method": ("sddm", "sdedit", "ilvr", "egsde", "plain"),
    "variance": ("small", "large", "learned"),
    "policy": (1, 2, 3),
    "order": (1, 2),
    "manifold": ("moments", "means", "lowpass", "none"),
    "combination": ("min-norm", "sum"),
    "precision": ("float32", "bfloat16", "float16"),
}
ENERGIES = ("feature", "realism", "faithfulness")


@dataclass(frozen=True)
class Settings:
    method: str = "sddm"
    preset: str | None = None
    # The subsequence. Times are shares of the model's T.
    steps: int | None = None
    timesteps: Sequence[int] | None = None
    start: float | None = None
    t0: float | None = None
    spacing: float | None = None
    # The update.
    eta: float | None = None
    variance: str | None = None
    order: int | None = None
    # The guidance.
    manifold: str | None = None
    grid: int | tuple[int, int] | None = None
    policy: int | None = None
    refinements: int | None = None
    combination: str = "min-norm"
    step_size: float = 1.0
    lambda1: float | Sequence[float] = 25.0
    energies: Sequence[str | Callable] | None = None
    filters: Any = None
    extractor: Any = None
    lowpass: int = 8
    # The run.
    scale: int | None = None
    precision: str | None = None
    tile: int | None = None

    def __post_init__(self) -> None:
        for name, allowed in {**CHOICES, "preset": ("paper",)}.items():
            if getattr(self, name) not in (None, *allowed):
                choices = ", ".join(map(str, allowed))
                raise InputError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        for name in ("start", "t0", "eta"):
            if not 0 <= (getattr(self, name) or 0) <= 1:
                raise InputError(f"{name} must be between 0 and 1, not {getattr(self, name)}")
        for name, least in {
            "steps": 3,
            "refinements": 0,
            "lowpass": 1,
            "scale": 1,
            "tile": 16,
        }.items():
            value = getattr(self, name)
            if value is not None and (not hasattr(value, "__index__") or value < least):
                raise InputError(f"{name} must be a whole number from {least} up, not {value}")
        for name, value in [
            ("step_size", self.step_size),
            ("spacing", self.spacing),
            *(("lambda1", v) for v in self.lambdas(1)),
        ]:
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be positive, not {value}")
        if isinstance(self.energies, str) or callable(self.energies):
            raise InputError("energies must be a list")
        for energy in self.energies or ():
            if not callable(energy) and energy not in ENERGIES:
                raise InputError(
                    f"an energy is a function or one of {', '.join(ENERGIES)}, not {energy!r}"
                )

    def lambdas(self, count: int) -> list[float]:
        return list(self.lambda1) if isinstance(self.lambda1, Sequence) else [self.lambda1] * count


def make_settings(**given: Any) -> Settings:
    if unknown := set(given) - {field.name for field in fields(Settings)}:
        raise InputError(f"there is no setting called {', '.join(sorted(unknown))}")
    return Settings(**{name: value for name, value in given.items() if value is not None})
