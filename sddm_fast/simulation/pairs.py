"""Writes simulated pairs and their truth catalogue."""

import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np

from sddm_fast.errors import InputError
from sddm_fast.io.atomic import owning, replacing
from sddm_fast.io.npy import npy_writer
from sddm_fast.simulation.sky import BANDS, random_sky
from sddm_fast.simulation.surveys import CFHTLS, SDSS, observe

_COLUMNS = ("object", "kind", "x", "y", "redshift", "radius", "axis_ratio", "angle")


def write_pairs(
    out: Path, count: int, seed: int, advance: Callable[[int], None] = lambda _: None
) -> None:
    """A stamp depends on the seed and its index alone."""
    paths = [out / name for name in ("sdss.npy", "cfhtls.npy", "catalogue.csv")]
    if all(path.exists() for path in paths):
        raise InputError(f"{out} holds a simulation already: use another --out")
    with (
        owning(out),
        npy_writer(paths[0], (count, len(BANDS), SDSS.pixels, SDSS.pixels)) as add_sdss,
        npy_writer(paths[1], (count, len(BANDS), CFHTLS.pixels, CFHTLS.pixels)) as add_cfhtls,
        replacing(paths[2]) as catalogue,
        catalogue.open("w", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow(["stamp", *_COLUMNS, *(f"flux_{band}" for band in BANDS)])
        for stamp in range(count):
            rng = np.random.default_rng([seed, stamp])
            sky = random_sky(rng)
            add_sdss(observe(sky, SDSS, rng))
            add_cfhtls(observe(sky, CFHTLS, rng))
            table.writerows(
                [stamp, *(getattr(part, name) for name in _COLUMNS), *part.fluxes] for part in sky
            )
            advance(1)
