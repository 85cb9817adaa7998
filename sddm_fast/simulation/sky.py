"""A random patch of sky, as a catalogue. Fluxes are in nanomaggies and lengths in arcseconds."""

from dataclasses import dataclass, replace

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
    kind: str  # star, bulge, disc, clump or arm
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


def with_arms(sky: list[Component], rng: np.random.Generator) -> list[Component]:
    """Half of the large discs give some light to two logarithmic spirals, as chains of blobs."""
    parts = []
    for part in sky:
        if part.kind != "disc" or part.radius < 1.2 or rng.random() < 0.5:
            parts.append(part)
            continue
        share, winding = rng.uniform(0.1, 0.3), rng.choice([-1, 1]) * rng.uniform(1.5, 3)
        radii = np.linspace(0.5, 1.9, 12)
        arm = part.radius * radii * np.exp(1j * (winding * np.log(radii) + rng.uniform(0, np.pi)))
        squeeze = part.axis_ratio**0.5
        arm = (arm.real / squeeze + 1j * arm.imag * squeeze) * np.exp(1j * part.angle)
        shares = share / 2 * np.exp(-radii) / np.exp(-radii).sum()
        parts.append(replace(part, fluxes=part.fluxes * (1 - share)))
        blob = replace(part, kind="arm", radius=0.2 * part.radius)
        parts += [
            replace(blob, x=part.x + at.real, y=part.y + at.imag, fluxes=part.fluxes * own)
            for at, own in zip([*arm, *-arm], [*shares, *shares], strict=True)
        ]
    return parts
