import csv

import numpy as np
import pytest
from support import cli

from sddm_fast.io.normalise import pixel_noise
from sddm_fast.simulation.sky import Component
from sddm_fast.simulation.surveys import CFHTLS, SDSS, observe

pytest.importorskip("galsim")


@pytest.mark.parametrize("kind", ["star", "bulge", "disc"])
def test_both_surveys_see_the_catalogues_flux_in_the_same_place(kind):
    fluxes, peaks = np.array([1, 2, 3, 4, 5]) * 1e4, []
    for survey in (SDSS, CFHTLS):
        stamp = observe(
            [Component(0, kind, 2.0, -1.0, fluxes, 0.1, 1.0)], survey, np.random.default_rng(0)
        )
        assert np.allclose(stamp.sum((1, 2)), fluxes, rtol=0.01)
        axis = (np.arange(survey.pixels) - (survey.pixels - 1) / 2) * survey.pixel_scale
        assert np.allclose(
            [stamp[2].sum(0) @ axis / 3e4, stamp[2].sum(1) @ axis / 3e4], [2, -1], atol=0.03
        )
        peaks.append(stamp[2].max() / survey.pixel_scale**2)
    assert peaks[1] > 1.2 * peaks[0]


def test_the_command_writes_repeatable_pairs(tmp_path):
    for count in (6, 2):
        cli("simulate", "--out", tmp_path / str(count), "--count", count)
    sdss = np.load(tmp_path / "6/sdss.npy")
    assert (sdss.shape, np.load(tmp_path / "6/cfhtls.npy").shape) == (
        (6, 5, 64, 64),
        (6, 5, 128, 128),
    )
    assert np.array_equal(sdss[:2], np.load(tmp_path / "2/sdss.npy"))
    assert np.allclose(np.median([pixel_noise(x) for x in sdss], 0), SDSS.sky_noise, rtol=0.25)
    with open(tmp_path / "6/catalogue.csv") as file:
        assert {row["stamp"] for row in csv.DictReader(file)} == set("012345")
    assert "already" in cli("simulate", "--out", tmp_path / "2", code=1)


def test_the_hard_sky_has_arms_and_is_the_same_on_several_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("sddm_fast.simulation.pairs._CHUNK", 2)
    for count in (1, 2):
        cli(
            "simulate", "--out", tmp_path / str(count), "--count", 7, "--hard", "--processes", count
        )
    for name in ("sdss.npy", "cfhtls.npy", "catalogue.csv"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes()
    assert ",arm," in (tmp_path / "1/catalogue.csv").read_text()
