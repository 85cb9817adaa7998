"""Everything about a model but its weights."""

import math
from dataclasses import dataclass, field

import numpy as np

from sddm_fast.errors import InputError
from sddm_fast.io.normalise import Normalisation, Pixels


@dataclass(frozen=True)
class UNetConfig:
    in_channels: int
    out_channels: int
    widths: tuple[int, ...]  # one per level
    blocks: int = 2  # per level going down; going up there is one more
    attention: tuple[int, ...] = ()  # the levels that have it
    middle_attention: bool = True
    head_channels: int = 0  # 0: `heads` heads at every width
    heads: int = 1
    groups: int = 32  # 0: no GroupNorm
    epsilon: float = 1e-5
    scale_shift: bool = False  # the time embedding scales and shifts a norm, instead of adding
    residual_resampling: bool = False  # a block changes the size, instead of a convolution
    pad_after: bool = False  # a halving convolution pads the right and bottom alone
    stem_width: int = 0  # 0: the first level's
    time_features: int = 0  # 0: the first level's width
    time_width: int = 0  # 0: four times the features
    sine_first: bool = False
    frequency_shift: int = 0
    dropout: float = 0.0
    decoder: bool = True  # without it, a feature extractor; its head has out_channels classes

    @property
    def multiple(self) -> int:
        return 2 ** (len(self.widths) - 1)


@dataclass(frozen=True)
class Schedule:
    kind: str = "linear"  # linear, scaled_linear, cosine, or listed
    timesteps: int = 1000
    beta_start: float = 1e-4
    beta_end: float = 0.02
    betas: tuple[float, ...] = ()

    def abar(self) -> np.ndarray:
        if self.kind == "linear":
            betas = np.linspace(self.beta_start, self.beta_end, self.timesteps)
        elif self.kind == "scaled_linear":
            betas = np.linspace(self.beta_start**0.5, self.beta_end**0.5, self.timesteps) ** 2
        elif self.kind == "cosine":  # Nichol and Dhariwal 2021
            level = (
                np.cos((np.linspace(0, 1, self.timesteps + 1) + 0.008) / 1.008 * math.pi / 2) ** 2
            )
            betas = np.minimum(1 - level[1:] / level[:-1], 0.999)
        elif self.kind == "listed":
            betas = np.array(self.betas)
        else:
            raise InputError(f"the schedule must be linear or cosine, not {self.kind!r}")
        if len(betas) != self.timesteps or not ((betas > 0) & (betas < 1)).all():
            raise InputError(f"the schedule needs {self.timesteps} betas between 0 and 1")
        return np.cumprod(1 - betas)


@dataclass(frozen=True)
class Diffusion:
    """What a network's output means, and the data that it was trained on."""

    channels: int = 3
    size: int = 256
    schedule: Schedule = field(default_factory=Schedule)
    prediction: str = "epsilon"  # epsilon, v or sample
    learned_variance: bool = False
    clip: tuple[float, float] | None = (-1.0, 1.0)
    target: Normalisation = field(default_factory=Pixels)
    source: Normalisation = field(default_factory=Pixels)
    bands: tuple[str, ...] = ()
    scale: int = 1  # how many times coarser the sources' pixels are
    condition_channels: int = 0  # above 0 for a paired model
    residual: bool = False  # the network models target - condition

    @property
    def pictures(self) -> bool:
        return isinstance(self.target, Pixels)

    @property
    def source_channels(self) -> int:
        return self.condition_channels or self.channels
