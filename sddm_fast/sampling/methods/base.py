"""What the methods share. Making one plans its network calls; `start` and `advance` run them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from sddm_fast.errors import InputError
from sddm_fast.models.denoiser import Denoiser
from sddm_fast.models.levels import CLEAN, Level
from sddm_fast.ops.coefficients import step_coefficients
from sddm_fast.sampling.batch import Batch, Estimate, Visit
from sddm_fast.sampling.manifolds import Masked
from sddm_fast.sampling.settings import Settings
from sddm_fast.sampling.timesteps import evenly, subsequence

# Settings that a method must declare, each with the value that asks for nothing.
_OPTIONAL: dict[str, Any] = {"manifold": "none", "policy": 1, "energies": ()} | dict.fromkeys(
    ("grid", "strength", "toward", "away", "seeing", "psf", "target_seeing", "target_psf", "sigma")
)
_STRIDE, _FEWEST_STEPS = 1 / 20, 6  # one step per this share of T, and no fewer than so many
_SHORTER = 5  # how many times more steps a larger variance takes
_LATENT_VARIANCE = 4  # over that of a photo's pixels
USUAL_STRENGTH = 0.5  # gives the defaults


class Method:
    takes: tuple[str, ...] = ("strength",)  # of the optional settings
    takes_pairs = False
    reads_source = True
    paper_t0 = 0.5  # at 256 px, as a share of T ...
    paper_snr = 0.085  # ... and as the linear schedule's signal-to-noise ratio

    def __init__(self, settings: Settings, model: Denoiser, sides: tuple[int, int]) -> None:
        """`sides` are those of x."""
        self.model, self.sides, self.settings = model, sides, settings
        self.paired, self.paper = model.config.condition_channels > 0, settings.preset == "paper"
        # A photo's content scales with its size. A survey's pixel scale is fixed, whatever the cut.
        # Above its own size a model sees a part of the picture at a time, as it would a field.
        own = model.config.size // model.codec.zoom
        self.side = min(*sides, own) if model.config.pictures else own
        self.check()
        unset = {k: v for k, v in self.defaults().items() if getattr(settings, k) is None}
        self.settings = replace(settings, **unset, lowpass=self.kept_pixels())
        self.clip: tuple[float, float] | None = self.settings.clip or None
        self.t0 = self.timestep(settings.t0) if settings.t0 is not None else self.default_t0()
        self.visits = self.plan(self.choose_timesteps())

    def check(self) -> None:
        """Refuses what the user gave, before the defaults are filled in."""
        s = self.settings
        if self.paired and not self.takes_pairs:
            raise InputError(f"{s.method} is for unpaired models; a paired one needs no --method")
        for name, nothing in _OPTIONAL.items():
            value = getattr(s, name)
            if name in self.takes or value is None:
                continue
            if nothing is None or (tuple(value) if name == "energies" else value) != nothing:
                setup = "the paper's preset" if self.paper else "this model"
                raise InputError(f"{name} does not belong to {s.method} with {setup}")
        if s.strength is not None and s.t0 is not None:
            raise InputError("strength sets t0: give one of the two")
        if s.variance == "learned" and not self.model.config.learned_variance:
            raise InputError("this model has no learned variance: use variance small or large")

    def defaults(self) -> dict[str, Any]:
        # The second order restores the texture that long steps lose, as a larger variance does.
        second_order = not self.paper and not self.needs_short_steps()
        return {
            "eta": 1.0,
            "variance": "large" if self.paper else "small",
            "order": 2 if second_order else 1,
            "spacing": 2.0 if self.needs_short_steps() else 1.0,
            "clip": self.model.config.clip or False,
        }

    def needs_short_steps(self) -> bool:
        """Over a long step, a larger variance adds more noise than the next call expects."""
        return self.settings.variance not in (None, "small")

    def kept_pixels(self) -> int:
        """By the low-pass filter, along the shorter side."""
        enlarged = self.model.config.pictures and not self.paper
        return round(self.settings.lowpass * (min(self.sides) / self.side if enlarged else 1))

    def timestep(self, share: float) -> int:
        return min(round(share * self.model.timesteps), self.model.timesteps - 1)

    def timestep_at(self, snr: float) -> int:
        return min(round(self.model.time(Level.at_snr(snr))), self.model.first_timestep())

    def usual_snr(self) -> float:
        """At T0. A small picture loses its content to noise sooner than a large one."""
        snr = self.paper_snr * (256 / self.side) ** 2
        if self.model.codec.zoom > 1:
            snr /= _LATENT_VARIANCE
        strength = self.settings.strength
        return snr if strength is None else snr / max(strength / USUAL_STRENGTH, 1e-3) ** 3

    def default_t0(self) -> int:
        if self.paper and self.settings.strength is None:
            return int(self.paper_t0 * self.model.timesteps)
        return max(self.timestep_at(self.usual_snr()), 2)

    def default_start(self) -> int:
        return self.model.first_timestep()

    def default_steps(self, start: int) -> int:
        steps = max(round(start / self.model.timesteps / _STRIDE), _FEWEST_STEPS)
        return steps * (_SHORTER if self.needs_short_steps() else 1)

    def choose_timesteps(self) -> list[int]:
        s, total = self.settings, self.model.timesteps
        if s.timesteps is not None:
            given = [int(t) for t in s.timesteps]
            if not given or given != sorted(set(given) & set(range(total)), reverse=True):
                raise InputError(
                    f"timesteps must fall strictly, from at most {total - 1} to at least 0"
                )
            return given
        start = self.default_start() if s.start is None else self.timestep(s.start)
        if start < max(self.t0, 2):
            raise InputError(
                f"the start ({start}) must be at least 2, and not below t0 ({self.t0})"
            )
        if self.paper and (s.start is None or s.steps is None):
            return evenly(total, s.steps or 100, start)
        if (s.steps or 0) > total:
            raise InputError(f"{s.steps} steps do not fit in the model's {total} timesteps")
        return self.walk(start, min(s.steps or self.default_steps(start), start + 1))

    def walk(self, start: int, steps: int) -> list[int]:
        return subsequence(start, self.t0, steps, self.settings.spacing or 1.0)

    def guides(self, s: int) -> bool:
        """Whether the step down to timestep s is a guided one."""
        return False

    def step_clip(self) -> tuple[float, float] | None:
        return self.clip

    def plan(self, timesteps: list[int]) -> list[Visit]:
        model, settings, visits = self.model, self.settings, []
        for t, s in zip(timesteps, [*timesteps[1:], -1], strict=True):
            here = model.level(t)
            following = model.level(s) if s >= 0 else model.last_level(t) or CLEAN
            coefficients = step_coefficients(
                here.abar,
                following.abar,
                eta=settings.eta or 0.0,
                variance=settings.variance or "small",
                step_size=settings.step_size,
                clip=self.step_clip(),
                timestep=t,
            )
            visits.append(Visit(t, s, here, following, self.guides(s), coefficients))
        return visits

    def outline(self) -> dict[str, Any]:
        """What the defaults came to, in exact values."""
        s = self.settings
        return {
            "timesteps": [visit.t for visit in self.visits],
            "guided": sum(visit.guided for visit in self.visits),
            "update": {"eta": float(s.eta or 0), "variance": s.variance, "order": s.order},
        }

    def run(self, batch: Batch, done: Callable[[float], object] | None = None) -> Tensor:
        """The sampling loop. Nothing in it reads a value back from the device."""
        self.batch = batch
        self.previous: tuple[Level, Tensor] | None = None
        x = self.start()
        for visit in self.visits:
            x = self.advance(x, visit)
            if done:
                done(1 / len(self.visits))
        return self.finish(x)

    def start(self) -> Tensor:
        """The first x. Whatever depends on the sources alone is computed here too."""
        return self.batch.noise()

    def advance(self, x: Tensor, visit: Visit) -> Tensor:
        estimate = self.estimate(x, visit)
        if visit.guided:
            return self.guided_step(x, estimate, visit)
        return self.plain_step(x, estimate, visit)

    def finish(self, x: Tensor) -> Tensor:
        return self.clipped(x)

    def clipped(self, x: Tensor) -> Tensor:
        return x.clamp(*self.clip) if self.clip else x

    def estimate(self, x: Tensor, visit: Visit) -> Estimate:
        clean, variance = self.denoised(x, visit)
        clean = self.corrected(clean, visit)
        clean = self.extrapolated(clean, visit) if self.settings.order == 2 else clean
        return Estimate(clean, variance if self.settings.variance == "learned" else None)

    def denoised(self, x: Tensor, visit: Visit) -> Estimate:
        return self.batch.denoise(x, visit.here)

    def corrected(self, clean: Tensor, visit: Visit) -> Tensor:
        """The network's estimate, held to what is known of the result."""
        mask = self.batch.mask
        if mask is None:
            return clean
        return Masked(self.batch.source, mask, max(self.side // 16, 1)).restrict(clean)

    def extrapolated(self, clean: Tensor, visit: Visit) -> Tensor:
        """The clean estimate carried to the step's middle: DPM-Solver++(2M), Lu et al. 2022."""
        if clip := self.step_clip():
            clean = clean.clamp(*clip)
        if visit.s == visit.t:
            return clean
        previous, self.previous = self.previous, (visit.here, clean)
        if previous is None or visit.s < 0:
            return clean
        # The last steps span far more log-SNR than those before; the cap keeps them stable.
        ahead = math.log(visit.next.snr / visit.here.snr)
        reach = min(ahead / math.log(visit.here.snr / previous[0].snr), 2.0) / 2
        return clean + reach * (clean - previous[1])

    def plain_step(self, x: Tensor, estimate: Estimate, visit: Visit) -> Tensor:
        return self.batch.step(x, estimate, visit.coefficients)[0]

    def guided_step(self, x: Tensor, estimate: Estimate, visit: Visit) -> Tensor:
        raise NotImplementedError


class GuidedToT0(Method):
    """A method that guides from its start down to T0, and then takes plain steps."""

    def guides(self, s: int) -> bool:
        return s >= self.t0

    def choose_timesteps(self) -> list[int]:
        timesteps = super().choose_timesteps()
        if not any(map(self.guides, timesteps[1:])):
            raise InputError(f"no step would be guided: t0 ({self.t0}) must lie below the start")
        return timesteps
