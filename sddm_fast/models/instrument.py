"""What a survey model knows of its telescopes. survey/fit.py measures it at training time."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Instrument:
    """Each field has an entry per band, or is empty where the training data did not tell."""

    # The model's own PSF: a Moffat profile's FWHM, in the model's pixels.
    seeing: tuple[float, ...] = ()
    source_seeing: tuple[float, ...] = ()  # the pairs' usual one, in the source's pixels
    # The input's usual sky level, the result's level that goes with it, and the result's noise.
    sky: tuple[float, ...] = ()
    target_sky: tuple[float, ...] = ()
    target_noise: tuple[float, ...] = ()
    # For pairs that are one linear blur apart: that blur in the source's pixels, with a sum of
    # one, and the source's flux over the target's.
    kernel: tuple[tuple[tuple[float, ...], ...], ...] = ()
    gain: tuple[float, ...] = ()
    # The mean and covariance of the input's log fluxes about their mean over the bands.
    colours: tuple[float, ...] = ()
    colour_covariance: tuple[tuple[float, ...], ...] = ()
