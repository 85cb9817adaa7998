"""Settings, a model and an image size → the network calls to make and each one's coefficients."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sddm_fast.errors import InputError
from sddm_fast.models.config import Diffusion
from sddm_fast.ops import checks
from sddm_fast.ops.coefficients import step_coefficients
from sddm_fast.ops.constants import MAX_VECTORS
from sddm_fast.sampling.settings import Settings

# The papers' T0 at 256 px (0.5 T, and ILVR's 0.2 T), as the linear schedule's signal-to-noise.
_SNR_AT_256, _ILVR_SNR_AT_256 = 0.085, 1.93
_START_SNR_SHARE = 0.1
# One step per this share of T, and no fewer than so many; docs/results.md has the search.
_STRIDE, _FEWEST_STEPS = 1 / 20, 6
_PAIRED_STEPS, _PLAIN_STEPS = 25, 50


class Level(NamedTuple):
    """A noise level: the timestep, and ᾱ there."""

    t: int
    abar: float


class Visit(NamedTuple):
    """One network call, and the move from `here` to `next` that follows it."""

    here: Level
    next: Level  # `here` again in a refinement; (-1, 1.0) after the last step
    guided: bool
    row: list[float]


@dataclass(frozen=True)
class Plan:
    settings: Settings  # with the defaults filled in
    grid: tuple[int, int]
    visits: list[Visit]

    def outline(self) -> dict[str, Any]:
        """What the defaults came to, in exact values."""
        s = self.settings
        return {
            "grid": [int(count) for count in self.grid],
            "timesteps": [visit.here.t for visit in self.visits],
            "guided": sum(visit.guided for visit in self.visits),
            "update": {"eta": float(s.eta or 0), "variance": s.variance, "order": s.order},
        }


def _timestep_at(abar: np.ndarray, snr: float) -> int:
    return int(np.abs(np.log(abar / (1 - abar) / snr)).argmin())


def subsequence(start: int, t0: int, steps: int, spacing: float = 1.0) -> list[int]:
    """Falling timesteps that include start, t0 and 0, even in t^(1 / spacing) between those."""
    if steps > start + 1:
        raise InputError(
            f"{steps} steps do not fit in the {start + 1} timesteps from the start down"
        )
    power = 1 / spacing
    below = round((steps - 1) * (t0 / start) ** power)
    below = min(max(below, t0 > 0, steps - 1 - (start - t0)), t0, steps - 1 - (t0 < start))

    def between(low: int, high: int, gaps: int) -> list[int]:
        ideal = np.rint(np.linspace(low**power, high**power, gaps + 1) ** spacing).astype(int)
        least = np.arange(gaps + 1)  # keeps crowded timesteps distinct
        spare = np.maximum.accumulate(ideal - least).clip(low, high - gaps)
        return (spare + least).tolist()

    return (between(0, t0, below) + between(t0, start, steps - 1 - below)[1:])[::-1]


def _with_defaults(s: Settings, model: Diffusion) -> Settings:
    paired, paper = model.condition_channels > 0, s.preset == "paper"
    sddm = s.method == "sddm" and not paired
    if paired and s.method not in ("sddm", "plain"):
        raise InputError(f"{s.method} is for unpaired models; a paired one needs no --method")
    # The second order restores the texture that long steps lose; a larger variance does so itself.
    few_steps = not (paper or paired or s.method == "plain") and s.variance in (None, "small")
    defaults: dict[str, Any] = {
        "eta": 1.0,
        "variance": "large" if paper else "small",
        "order": 2 if few_steps else 1,
        "spacing": 2.0 if paired else 1.0,  # the last steps set the sky's noise
        "manifold": "moments" if sddm else "none",
        "policy": 3 if sddm else 1,
        "refinements": 1 if s.policy == 2 else 4,
        "energies": ["feature"] if sddm else ["realism", "faithfulness"] * (s.method == "egsde"),
        "scale": model.scale,
    }
    s = replace(s, **{k: v for k, v in defaults.items() if getattr(s, k) is None})
    energies = s.energies or ()
    if paired and s.manifold == "none":
        s = replace(s, method="plain")
    if s.method == "sddm" and s.manifold == "none":
        raise InputError("sddm needs a manifold; without one, use method sdedit or plain")
    if s.method != "sddm" and (s.manifold != "none" or s.policy != 1 or s.grid is not None):
        raise InputError("manifold, grid and policy belong to sddm, on a manifold")
    if energies and s.method not in ("sddm", "egsde"):
        raise InputError("energies belong to egsde, and to sddm on a manifold")
    if s.method == "egsde" and not set(energies) <= {"realism", "faithfulness"}:
        raise InputError("egsde has weights for realism and faithfulness alone")
    if len(energies) >= MAX_VECTORS or len(s.lambdas(len(energies))) != len(energies):
        raise InputError(
            f"give at most {MAX_VECTORS - 1} energies, and one lambda1 or one for each"
        )
    if s.variance == "learned" and not model.learned_variance:
        raise InputError("this model has no learned variance: use variance small or large")
    if paired and s.scale != model.scale:
        raise InputError(f"this paired model was trained at scale {model.scale}, not {s.scale}")
    if paired and s.method == "sddm" and model.channels != model.condition_channels:
        raise InputError("a manifold needs a source with the target's bands")
    return s


def _timesteps(s: Settings, abar: np.ndarray, side: int, paired: bool) -> tuple[list[int], int]:
    """The subsequence, and T0."""
    total, paper = len(abar), s.preset == "paper"
    snr = (_ILVR_SNR_AT_256 if s.method == "ilvr" else _SNR_AT_256) * (256 / side) ** 2
    if s.t0 is not None:
        t0 = min(round(s.t0 * total), total - 1)
    elif paired or s.method == "plain":
        t0 = 0
    elif paper:
        t0 = total // (5 if s.method == "ilvr" else 2)
    else:
        t0 = _timestep_at(abar, snr)

    from_source = s.method in ("sdedit", "egsde")
    if s.timesteps is not None:
        timesteps = [int(t) for t in s.timesteps]
        if not timesteps or timesteps != sorted(set(timesteps) & set(range(total)), reverse=True):
            raise InputError(
                f"timesteps must fall strictly, from at most {total - 1} to at least 0"
            )
    elif paper and s.start is None:
        timesteps = (
            np.linspace(0, total - 1, min(s.steps or 100, total)).round().astype(int).tolist()[::-1]
        )
        timesteps = [t for t in timesteps if t <= t0 or not from_source]
    else:
        if s.start is not None:
            start = min(round(s.start * total), total - 1)
        elif from_source:
            start = t0
        elif s.method == "sddm" and not paired:
            start = _timestep_at(abar, _START_SNR_SHARE * min(snr, abar[t0] / (1 - abar[t0])))
        else:
            start = total - 1
        if start < max(t0, 2):
            raise InputError(f"the start ({start}) must be at least 2, and not below t0 ({t0})")
        usual = max(round(start / total / _STRIDE), _FEWEST_STEPS)
        usual = _PAIRED_STEPS if paired else _PLAIN_STEPS if s.method == "plain" else usual
        steps = s.steps or min(usual, start + 1)
        timesteps = subsequence(start, t0, steps, s.spacing or 1.0)
    if s.method in ("sddm", "ilvr") and not any(t >= t0 for t in timesteps[1:]):
        raise InputError(f"no step would be guided: t0 ({t0}) must lie below the start")
    return timesteps, t0


def make_plan(settings: Settings, model: Diffusion, height: int, width: int) -> Plan:
    s, abar = _with_defaults(settings, model), model.schedule.abar()
    # A photo's content scales with its size. A survey's pixel scale is fixed, whatever the cut.
    side = min(height, width) if model.pictures else model.size
    timesteps, t0 = _timesteps(s, abar, side, model.condition_channels > 0)
    block = max(side / 16, 4)
    usual = (
        16 if s.preset == "paper" else (max(round(height / block), 1), max(round(width / block), 1))
    )
    grid = (
        checks.grid_of(usual if s.grid is None else s.grid, height, width)
        if s.method == "sddm"
        else (1, 1)
    )

    levels = [Level(t, float(abar[t])) for t in timesteps] + [Level(-1, 1.0)]
    visits = []
    for here, following, after in zip(levels, levels[1:], [*levels[2:], levels[-1]], strict=False):
        guided = s.method == "egsde" or (s.method in ("sddm", "ilvr") and following.t >= t0)
        coefficients = step_coefficients(
            here.abar,
            following.abar,
            prediction="sample" if s.order == 2 else model.prediction,
            eta=s.eta or 0.0,
            variance=s.variance or "small",
            step_size=s.step_size,
            clip=None if s.method == "egsde" else model.clip,
            timestep=here.t,
        )
        # The energy's weight, as if the stride were T / 100.
        b = 1 - (here.abar / following.abar) ** (len(abar) / (100 * (here.t - following.t)))
        ratios = [
            value * b / math.sqrt(max(1 - b, 1e-12)) for value in s.lambdas(len(s.energies or ()))
        ]
        if guided and (s.policy == 2 or (s.policy == 3 and after.t < t0)):
            refinement = coefficients.refinement(here.abar).row(ratios)
            visits += [Visit(here, here, True, refinement)] * (s.refinements or 0)
        visits.append(Visit(here, following, guided, coefficients.row(ratios)))
    return Plan(s, grid, visits)
