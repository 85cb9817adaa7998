"""Which of a model's bands an image holds, and whether each is what it is said to be."""

from collections.abc import Sequence
from itertools import combinations, permutations

import numpy as np

from sddm_fast.errors import InputError
from sddm_fast.io.normalise import Stretch
from sddm_fast.models.config import Domain
from sddm_fast.survey.background import Background, blocks_of, measure_background

# In natural logarithms. A paired model knows its survey's depths, and an unpaired one only guesses.
_KNOWN_DEPTH_SCATTER, _GUESSED_DEPTH_SCATTER = 0.2, 0.45
_FEWEST_PIXELS = 32 * 32
_COLOUR_FLOOR = 0.15  # real colours stray further than any training set's
_CONVINCING = 11  # the fall in χ² for which a band is called wrong


def band_places(domain: Domain, names: Sequence[str] | None) -> list[int]:
    """For each band of the input, its place among the model's."""
    count, known = domain.source_channels, [band.lower() for band in domain.source_bands]
    given = [name.lower() for name in names or ()]
    # Names that the model does not know at all only join files, in the model's order.
    if not given or (len(given) == count and not set(given) & set(known)):
        return list(range(count))
    if not known:
        raise InputError(f"the model's {count} bands have no names, so the input must hold all")
    listed = ",".join(domain.source_bands)
    if len(set(given)) < len(given) or not set(given) <= set(known):
        raise InputError(f"--bands must name some of the model's, {listed}, once each")
    if domain.condition_channels and len(given) < count:
        raise InputError(
            f"a paired model needs all its bands, {listed}: use an unpaired one for fewer"
        )
    return [known.index(name) for name in given]


def stand_ins(places: Sequence[int], count: int) -> list[int]:
    """For each of the model's bands, the input's band that is it, or nearest to it."""
    return [int(np.abs(np.subtract(places, band)).argmin()) for band in range(count)]


def stand_in_factors(domain: Domain, places: Sequence[int]) -> np.ndarray:
    """(C, 1, 1): each of the model's bands over its stand-in, at the usual colours."""
    record, units = domain.instrument, domain.source
    usual = np.array(
        units.softening if isinstance(units, Stretch) else [1] * domain.source_channels
    )
    usual = np.exp(record.colours) if record and record.colours else usual
    return (usual / usual[places][stand_ins(places, len(usual))]).astype(np.float32)[:, None, None]


def in_all_bands(domain: Domain, places: Sequence[int], image: np.ndarray) -> np.ndarray:
    """(C, H, W) in the model's order, with stand-ins for the bands that are missing."""
    if list(places) == list(range(domain.source_channels)):
        return image
    nearest, units = stand_ins(places, domain.source_channels), domain.source
    if len(places) == len(nearest) or not isinstance(units, Stretch):
        return image[nearest]
    offset = np.array(units.offset, np.float32)[:, None, None]
    return (image - offset[places])[nearest] * stand_in_factors(domain, places) + offset


def log_fluxes(image: np.ndarray, sky: Background) -> tuple[np.ndarray, np.ndarray] | None:
    """Each band's light where the bands together are bright, and its error; None if nowhere."""
    if not sky.noise.all():
        return None
    blocks = blocks_of((image - sky.level) / sky.noise)[0]
    significance = np.nan_to_num(blocks.sum((2, 3))) / blocks.shape[-1]
    bright = significance.mean(0) > 5
    if not bright.any():
        return None
    # The root keeps one bright star from setting the colours of a whole field.
    weights = significance[:, bright].mean(0) ** -0.5
    error = np.linalg.norm(weights)
    flux = np.maximum(significance[:, bright] @ weights, error)
    return np.log(flux * sky.noise.ravel()), error / flux


def check_bands(name: str, domain: Domain, places: Sequence[int], image: np.ndarray) -> None:
    """Refuses an image with a band that is empty, misplaced or in other units. Holes are NaN."""
    count, units = len(places), domain.source
    if count < 2 or not isinstance(units, Stretch):
        return
    names = [domain.source_bands[p] if domain.source_bands else str(p) for p in places]
    flat = image.reshape(count, -1)
    empty = ~(np.fmax.reduce(flat, 1) > np.fmin.reduce(flat, 1))
    if empty.any() and not empty.all():
        mend = "mend it" if domain.condition_channels else "leave it out, with --bands"
        raise InputError(
            f"{name}: band {names[empty.argmax()]} is empty: {mend}, or pass --any-range"
        )
    sky, record = measure_background(image[None]), domain.instrument
    # Only an open sky's noise is steady enough to judge by.
    open_sky = (np.abs(image - sky.level[0]) < 2 * sky.pixel_noise[0]).mean((1, 2))
    steady = flat.shape[1] >= _FEWEST_PIXELS and open_sky.min() > 0.4
    if not (sky.noise.all() and units.noise[0]):
        return
    known = domain.condition_channels and record and record.seeing
    scatter = _KNOWN_DEPTH_SCATTER if known else _GUESSED_DEPTH_SCATTER
    depth = np.log(sky.pixel_noise.ravel()), np.log(units.softening)[places]
    clues = [(*depth, scatter**2 * np.eye(count))]
    if record and record.colours and (light := log_fluxes(image[None], sky)):
        covariance = np.array(record.colour_covariance)[np.ix_(places, places)]
        covariance += np.eye(count) * (_COLOUR_FLOOR**2 + np.mean(light[1] ** 2))
        clues.append((light[0], np.array(record.colours)[places], covariance))

    orders = np.array(_orders(count))
    misfits, pull, stiffness = np.zeros(len(orders)), np.zeros(count), np.zeros(count)
    verdicts = []  # by each clue alone, the logarithm of each band's factor
    for seen, usual, covariance in clues:
        precision = np.linalg.inv(covariance + 1e4)  # what all bands share is free
        errors = seen[orders] - usual
        misfits = misfits + np.einsum("oi,ij,oj->o", errors, precision, errors)
        pull, stiffness = pull + precision @ errors[0], stiffness + precision.diagonal()
        verdicts.append(precision @ errors[0] / precision.diagonal())
    # Each band's best rescaling, and how much that would explain.
    factors, explained = np.exp(pull / stiffness), pull**2 / stiffness
    worst, best = explained.argmax(), orders[misfits.argmin()]
    reordered = misfits[0] - misfits.min()
    if steady and reordered > max(_CONVINCING, explained[worst]) and misfits.min() < misfits[0] / 2:
        held = ",".join(names[band] for band in np.argsort(best))
        raise InputError(
            f"{name}: by their noise and colours its bands look like {held}, not "
            f"{','.join(names)}: state their order with --bands, or pass --any-range"
        )
    # Other units move a band's noise and its colour alike. A deeper band moves its noise alone.
    shifts = np.array(verdicts)[:, worst] * np.sign(pull[worst])
    agreed = len(shifts) > 1 and shifts.min() > np.log(1.5)
    least = np.log(30 if not steady else 2.5 if agreed else 8)
    if explained[worst] > 2 * _CONVINCING and abs(np.log(factors[worst])) > least:
        raise InputError(
            f"{name}: band {names[worst]} is about {factors[worst]:.2g} times what its other "
            "bands suggest: convert it to their units, or pass --any-range"
        )


def _orders(count: int) -> list[Sequence[int]]:
    """The given order first. Of many bands: reversed, or with two exchanged."""
    if count <= 5:
        return list(permutations(range(count)))
    swaps = ({a: b, b: a} for a, b in combinations(range(count), 2))
    return [range(count), range(count)[::-1], *([s.get(i, i) for i in range(count)] for s in swaps)]
