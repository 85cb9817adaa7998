"""What a user may set for a training run. None means "suit the data and the device"."""

import math
from dataclasses import dataclass
from pathlib import Path

from sddm_fast.errors import InputError

_CHOICES = {
    "preset": ("tiny", "small", "base", "s2c"),
    "prediction": ("epsilon", "v"),
    "schedule": ("linear", "cosine"),
    "augment": ("none", "flip", "turns"),
    "precision": ("float32", "bfloat16", "float16"),
}
_COUNTS = ("steps", "batch_size", "accumulate", "save_every", "size", "crop", "scale")


@dataclass(frozen=True)
class TrainOptions:
    target: Path
    out: Path
    condition: Path | None = None
    classify: Path | None = None
    init: str | None = None
    preview: Path | None = None
    preset: str | None = None
    steps: int | None = None
    batch_size: int | None = None
    accumulate: int = 1
    learning_rate: float | None = None
    ema: float = 0.9995
    moment_loss: float = 0.0
    seed: int = 0
    save_every: int | None = None
    prediction: str | None = None
    residual: bool | None = None
    schedule: str | None = None
    augment: str | None = None
    size: int | None = None
    crop: int | None = None
    scale: int | None = None
    bands: tuple[str, ...] = ()
    key: str | None = None
    condition_key: str | None = None
    layout: str | None = None
    precision: str | None = None
    device: str = "auto"
    backend: str = "auto"

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in (None, *allowed):
                raise InputError(f"--{name} must be one of {', '.join(allowed)}")
        for name in (*_COUNTS, "learning_rate"):
            if getattr(self, name) is not None and not 0 < getattr(self, name) < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be positive")
        if not 0 <= self.ema < 1 or not self.moment_loss >= 0 or self.seed < 0:
            raise InputError(
                "--ema must be from 0 to below 1; --moment-loss and --seed not negative"
            )
        if self.classify and (self.condition or self.init):
            raise InputError("--classify trains a new extractor: drop --condition and --init")
        if self.init and (
            self.preset or self.prediction or self.schedule or self.residual is not None
        ):
            raise InputError("--init brings its own architecture, prediction and schedule")
        if self.condition and self.scale:
            raise InputError("a paired model takes its scale from the pairs: drop --scale")
        if self.residual and not self.condition:
            raise InputError("--residual needs --condition")
