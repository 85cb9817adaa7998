"""A request to translate files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sddm_fast.options import bands_option, check_options, key_option, layout_option, option


@dataclass(frozen=True, kw_only=True)
class Handling:
    """The options, beside the sampler's settings, that the command and `translate` share."""

    seed: int = option("Names the noise (0).", None, 0, least=-(2**63), most=2**64 - 1)
    samples: int = option(
        "Draws per image, with their mean and spread.", None, 1, least=1, most=1000
    )
    size: int | None = option(
        "Pictures' shorter side; by default the model's.", "Data", positive=True
    )
    crop: bool = option("Keep pictures' central square.", "Data", False)
    key: str | None = key_option()
    layout: str | None = layout_option()
    bands: tuple[str, ...] = bands_option(
        "The bands that the input holds, in its order, as g,r,i; joins FITS files named by band."
    )
    any_range: bool = option("Accept values far from the training data's.", "Data", False)
    batch_size: int | None = option(
        "By default, chosen to fit the memory.", "Hardware", positive=True
    )

    def __post_init__(self) -> None:
        check_options(self)


@dataclass(frozen=True)
class Job(Handling):
    inputs: list[Path]
    model: str
    out: Path
    settings: dict[str, Any] = field(default_factory=dict)  # for translate
    hints: dict[str, Any] = field(default_factory=dict)  # for load_model
    trace: bool = False
    device: str = "auto"
    backend: str = "auto"

    @property
    def folders(self) -> list[str]:
        """Where each version of a result goes: the only draw, or the mean, spread and draws."""
        if self.samples == 1:
            return [""]
        return ["mean/", "std/", *(f"draws/{draw}/" for draw in range(self.samples))]
