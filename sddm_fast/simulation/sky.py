"""A random patch of sky, as a catalogue. Fluxes are in nanomaggies and lengths in arcseconds."""

from dataclasses import dataclass

import numpy as np

BANDS = ("u", "g", "r", "i", "z")
FIELD = 25.344  # the side of a stamp
_WAVELENGTHS = np.array([3550.0, 4690.0, 6170.0, 7480.0, 8930.0])
# u-g, g-r, r-i and i-z along a rough stellar locus, from white dwarfs to M dwarfs.
_LOCUS = np.array(
    [[0.2, -0.3, -0.3, -0.3], [1.1, 0.3, 0.1, 0.0], [2.2, 1.0, 0.4, 0.2], [2.7, 1.5, 1.6, 0.9]]
)


@dataclass(frozen=True)
class Component:
    object: int  # 0 is the stamp's central object
    kind: str  # star, bulge, disc or clump
    x: float
    y: float
    fluxes: np.ndarray
    redshift: float = 0.0
    radius: float = 0.0  # half-light
    axis_ratio: float = 1.0
    angle: float = 0.0


def _nanomaggies(magnitude: float) -> float:
    return 10 ** (0.4 * (22.5 - magnitude))


def _spectrum(rng: np.random.Generator, age: float, redshift: float) -> np.ndarray:
    """Fluxes over r's: a power law with a 4000 Å break, both growing with age (0 to 1)."""
    rest = _WAVELENGTHS / (1 + redshift)
    broken = 1 - (0.25 + 0.4 * age) / (1 + np.exp((rest - 4000) / 250))
    fluxes = rest ** (2.1 * age - 0.2) * broken * rng.lognormal(0, 0.07, 5)
    return fluxes / fluxes[2]


def _star(rng: np.random.Generator, number: int, x: float, y: float, magnitude: float) -> Component:
    along = rng.uniform(0, len(_LOCUS) - 1)
    colours = [np.interp(along, range(len(_LOCUS)), column) for column in _LOCUS.T]
    magnitudes = -np.cumsum([0, *(colours + rng.normal(0, 0.15, 4))])
    fluxes = _nanomaggies(magnitude) * 10 ** (-0.4 * (magnitudes - magnitudes[2]))
    return Component(number, "star", x, y, fluxes)


def _galaxy(
    rng: np.random.Generator, number: int, x: float, y: float, magnitude: float
) -> list[Component]:
    flux = _nanomaggies(magnitude)
    redshift = min(0.12 * 10 ** (0.14 * (magnitude - 17.5)) * rng.lognormal(0, 0.45), 1.2)
    radius = min(2.0 * 10 ** (-0.11 * (magnitude - 17.5)) * rng.lognormal(0, 0.35), 6.0)
    bulge, ratio, angle = rng.beta(0.9, 1.3), rng.uniform(0.25, 1), rng.uniform(0, np.pi)

    dust = (_WAVELENGTHS / _WAVELENGTHS[2]) ** rng.exponential(0.45)

    def part(kind: str, share: float, age: float, *shape: float, at: complex = 0) -> Component:
        fluxes = flux * share * dust * _spectrum(rng, age, redshift)
        return Component(number, kind, x + at.real, y + at.imag, fluxes, redshift, *shape)

    clumps = rng.poisson(6 * (1 - bulge)) if magnitude < 19.5 else 0
    shares = (1 - bulge) * rng.uniform(0.005, 0.035, min(clumps, 10))
    disc_age = rng.uniform(0.1, 0.6) + 0.4 * bulge
    parts = [
        part(
            "bulge", bulge, rng.uniform(0.7, 1.05), radius * (0.25 + 0.5 * bulge), ratio**0.4, angle
        ),
        part("disc", 1 - bulge - shares.sum(), disc_age, radius, ratio, angle),
    ]
    for share in shares:
        along, across = rng.normal(0, radius, 2)
        at = complex(along / ratio**0.5, across * ratio**0.5) * np.exp(1j * angle)
        parts.append(part("clump", share, rng.uniform(0, 0.3), rng.uniform(0.1, 0.4), at=at))
    return parts


def random_sky(rng: np.random.Generator) -> list[Component]:
    def anywhere() -> tuple[float, float]:
        x, y = rng.uniform(-0.55 * FIELD, 0.55 * FIELD, 2)
        return x, y

    x, y = rng.uniform(-0.3, 0.3, 2)
    if rng.random() < 0.15:
        sky = [_star(rng, 0, x, y, rng.uniform(12.5, 19.5))]
    else:
        sky = _galaxy(rng, 0, x, y, rng.triangular(14.5, 18.0, 19.5))
    for _ in range(rng.poisson(3)):
        sky += _galaxy(rng, sky[-1].object + 1, *anywhere(), max(24 - rng.exponential(2), 15.5))
    for _ in range(rng.poisson(0.6)):
        sky.append(_star(rng, sky[-1].object + 1, *anywhere(), rng.triangular(12.5, 22, 22)))
    return sky
