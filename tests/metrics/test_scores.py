import numpy as np
import pytest
from pytorch_fid import fid_score
from scipy import linalg
from skimage import metrics

from sddm_fast.metrics import distances, faithfulness, photometry
from sddm_fast.metrics.score import median_score

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 11, 40)])
def test_ssim_and_psnr_match_scikit_image(shape):
    a = RNG.random(shape)
    b = (a + RNG.normal(0, 0.2, shape)).clip(0, 1)
    wanted = metrics.structural_similarity(
        a, b, data_range=1, channel_axis=0, gaussian_weights=True, use_sample_covariance=False
    )
    assert faithfulness.ssim(a, b) == pytest.approx(wanted, abs=1e-9)
    assert faithfulness.psnr(a, b) == pytest.approx(metrics.peak_signal_noise_ratio(a, b), abs=1e-9)


def test_frechet_matches_pytorch_fid_and_is_finite_on_few_images(monkeypatch):
    sqrtm = linalg.sqrtm  # newer SciPy has dropped the argument that pytorch-fid passes
    monkeypatch.setattr(linalg, "sqrtm", lambda matrix, disp: (sqrtm(matrix), 0))
    a, b = (
        distances.gaussian(RNG.normal(size=(300, 40)) @ RNG.normal(size=(40, 40)) + i)
        for i in (0, 1)
    )
    assert distances.frechet(a, b) == pytest.approx(
        fid_score.calculate_frechet_distance(*a, *b), abs=1e-6
    )
    few, other = RNG.normal(size=(2, 10, 512))
    assert np.isfinite(distances.frechet_score(few, distances.gaussian(other))).all()
    assert distances.frechet(distances.gaussian(few), distances.gaussian(few)) == pytest.approx(
        0, abs=1e-6
    )


def test_the_kernel_distance_is_unbiased_and_its_interval_covers():
    def direct(x, y):
        xx, yy, xy = ((a @ b.T / 8 + 1) ** 3 for a, b in [(x, x), (y, y), (x, y)])
        return sum(k[~np.eye(len(k), dtype=bool)].mean() for k in (xx, yy)) - 2 * xy.mean()

    draws = [(RNG.normal(0.4, 1, (40, 8)), RNG.normal(0, 1, (60, 8))) for _ in range(200)]
    scores = [distances.kernel_score(x, y) for x, y in draws]
    assert scores[0].value == pytest.approx(direct(*draws[0]))
    truth = np.mean([score.value for score in scores])
    assert 0.88 < np.mean([score.low < truth < score.high for score in scores]) < 0.995
    x, y = draws[0]
    assert distances.kernel_score(x, y, baseline=x.copy())[:3] == (0, 0, 0)


def test_the_medians_interval_covers():
    scores = [median_score(RNG.standard_cauchy(101)) for _ in range(300)]
    assert 0.9 < np.mean([score.low < 0 < score.high for score in scores]) < 0.99


def test_photometry_finds_known_differences():
    y, x = np.indices((96, 96)) - 47.5

    def stamp(fluxes, width, noise, squeeze=1.0):
        blob = np.exp(-((x * squeeze) ** 2 + (y / squeeze) ** 2) / (2 * width**2)) / (
            2 * np.pi * width**2
        )
        return np.multiply.outer(fluxes, blob) + RNG.normal(0, noise, (2, 96, 96))

    truth = stamp([100, 100], 3, 1e-3)
    errors = photometry.compare(stamp([110, 100], 3.6, 2e-3), truth, 15, "gr")
    assert errors["flux_bias_g"] == pytest.approx(0.1, abs=0.005)
    assert errors["colour_shift_g-r"] == pytest.approx(-2.5 * np.log10(1.1), abs=0.005)
    assert errors["radius_error"] == pytest.approx(0.2, abs=0.02)
    assert errors["peak_bias_r"] == pytest.approx(1 / 1.44 - 1, abs=0.01)
    assert errors["sky_noise_ratio_r"] == pytest.approx(2, abs=0.15)
    assert errors["ellipticity_error"] < 0.01
    assert (
        photometry.compare(stamp([100, 100], 3, 1e-3, 1.3), truth, 15, "gr")["ellipticity_error"]
        > 0.2
    )
