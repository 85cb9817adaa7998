"""One known sky, drawn on any pixel grid; and short ways to train on it."""

import json
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS
from support import cli

STARS = [(0.0, 0.0, 900.0), (2.4, -1.5, 500.0), (-3.0, 2.6, 700.0), (-1.5, -3.4, 400.0)]


def sky_wcs(arcseconds, side, degrees=0.0, shift=0.0, mirrored=False):
    """`shift` moves the middle north, in arcseconds."""
    wcs, turn = WCS(naxis=2), np.radians(degrees)
    wcs.wcs.ctype, wcs.wcs.crval = ["RA---TAN", "DEC--TAN"], [150, 2 + shift / 3600]
    wcs.wcs.crpix = [(side + 1) / 2] * 2
    wcs.wcs.cdelt = [(1 if mirrored else -1) * arcseconds / 3600, arcseconds / 3600]
    wcs.wcs.pc = [[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]
    return wcs


def draw_sky(wcs, side, noise=0.01, seed=0, sigma=0.8):
    """Flux a pixel. `sigma` is the stars', in arcseconds."""
    ra, dec = wcs.pixel_to_world_values(*np.indices((side, side))[::-1])
    x, y = (ra - 150) * 3600 * np.cos(np.radians(2)), (dec - 2) * 3600
    spread = 2 * sigma**2
    light = sum(flux * np.exp(-((x - a) ** 2 + (y - b) ** 2) / spread) for a, b, flux in STARS)
    area = (wcs.wcs.cdelt[1] * 3600) ** 2
    grain = np.random.default_rng(seed).normal(0, noise, x.shape)
    return np.float32(light * area / (spread * np.pi) + grain)


def write_sky(path, arcseconds, side, gain=1.0, seed=0, sigma=0.8, **placing):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    wcs = sky_wcs(arcseconds, side, **placing)
    fits.writeto(path, gain * draw_sky(wcs, side, seed=seed, sigma=sigma), wcs.to_header())


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 1, shape).astype(np.float32)


def train(command, steps=1, out="run", code=0):
    given = f"train --batch-size 2 --save-every 99 {command} --steps {steps} --out {out}"
    return cli(*given.split(), code=code)


def domain_of(run="run"):
    return json.loads(Path(run, "config.json").read_text())["diffusion"]


def contents(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path: path.read_bytes() for path in files}
