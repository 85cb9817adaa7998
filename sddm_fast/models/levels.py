"""Noise levels, and what a network's output at one of them means."""

import math
from typing import Any, NamedTuple


class Level(NamedTuple):
    """x = signal · clean + noise · ε, with signal² + noise² = 1."""

    signal: float
    noise: float

    @classmethod
    def of(cls, abar: float) -> "Level":
        return cls(math.sqrt(abar), math.sqrt(1 - abar))

    @classmethod
    def at_snr(cls, snr: float) -> "Level":
        return cls(math.sqrt(snr / (1 + snr)), math.sqrt(1 / (1 + snr)))

    @property
    def abar(self) -> float:
        return self.signal**2

    @property
    def snr(self) -> float:
        return (self.signal / self.noise) ** 2 if self.noise else math.inf


CLEAN = Level(1.0, 0.0)


def output_factors(prediction: str, signal: Any, noise: Any) -> tuple[Any, Any]:
    """A perfect network gives of_clean · clean + of_noise · ε. Takes numbers or tensors."""
    return {"epsilon": (0.0, 1.0), "v": (-noise, signal), "sample": (1.0, 0.0)}[prediction]


def clean_factors(prediction: str, signal: Any, noise: Any) -> tuple[Any, Any]:
    """The clean estimate is of_x · x + of_output · output."""
    of_clean, of_noise = output_factors(prediction, signal, noise)
    determinant = of_noise * signal - of_clean * noise
    return of_noise / determinant, -noise / determinant
