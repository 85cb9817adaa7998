"""A ugriz FITS cube at SDSS's pixel scale goes in, and one at CFHTLS's comes out.

Usage: python examples/fits_stamp.py OUT
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.wcs import WCS

out = Path(sys.argv[1])
out.mkdir(parents=True, exist_ok=True)

# An inclined disc on SDSS's sky noise, in nanomaggies.
y, x = np.indices((64, 64)) - 31.5
disc = np.exp(-np.sqrt(x**2 + 3 * y**2 + 9) / 4)
peaks, sky = np.array([[0.8, 3, 6, 8, 10], [0.043, 0.019, 0.03, 0.048, 0.169]])[..., None, None]
wcs = WCS(naxis=2)
wcs.wcs.ctype, wcs.wcs.crval = ["RA---TAN", "DEC--TAN"], [150.1, 2.2]
wcs.wcs.crpix, wcs.wcs.cdelt = [32.5, 32.5], [-0.396 / 3600, 0.396 / 3600]
cube = np.random.default_rng(0).normal(peaks * disc, sky)
fits.writeto(out / "stamp.fits", cube, wcs.to_header(), overwrite=True)

command = "sample stamp.fits --model sdss-to-cfhtls --out sharp"
subprocess.run([sys.executable, "-m", "sddm_fast", *command.split()], cwd=out, check=True)

for name in ("stamp.fits", "sharp/stamp.fits"):
    data, header = fits.getdata(out / name, header=True)
    scale = WCS(header).celestial.proj_plane_pixel_scales()[0].to("arcsec")
    print(f"{name}: shape {data.shape}, {scale:.3f} a pixel, r flux {data[2].sum():.1f}")
