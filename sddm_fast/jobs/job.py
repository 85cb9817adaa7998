"""A request to translate files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Job:
    inputs: list[Path]
    model: str
    out: Path
    settings: dict[str, Any] = field(default_factory=dict)  # for translate
    hints: dict[str, Any] = field(default_factory=dict)  # for load_model
    seed: int = 0
    samples: int = 1
    size: int | None = None
    crop: bool = False
    key: str | None = None
    layout: str | None = None
    bands: tuple[str, ...] = ()
    any_range: bool = False
    trace: bool = False
    batch_size: int | None = None
    device: str = "auto"
    backend: str = "auto"

    @property
    def folders(self) -> list[Path]:
        """Where each version of a result goes: the only draw, or the mean, spread and draws."""
        if self.samples == 1:
            return [self.out]
        draws = (self.out / "draws" / str(draw) for draw in range(self.samples))
        return [self.out / "mean", self.out / "std", *draws]
