"""--strength, --mask, --same-noise and --toward."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import assert_close, cli, smooth_picture, write_pictures

from sddm_fast import Denoiser, Domain, InputError, translate
from sddm_fast.metrics.faithfulness import ssim
from sddm_fast.sampling import examples
from sddm_fast.sampling.methods import few_steps

METHODS = [
    {},
    {"method": "sdedit"},
    {"method": "ilvr"},
    {"method": "egsde", "energies": ["faithfulness"]},
]


def spectrum(sides):
    rows, columns = (torch.fft.fftfreq(side) ** 2 for side in sides)
    return 0.0003 / (rows[:, None] + columns + 0.005) ** 2


class Smooth(Denoiser):
    """Exact for Gaussian pictures of that spectrum, such as `photos` makes."""

    config = Domain(size=32)

    def denoise(self, x, level, condition):
        power = spectrum(x.shape[2:])
        gain = level.signal * power / (level.abar * power + level.noise**2)
        return torch.fft.ifft2(torch.fft.fft2(x) * gain).real


def photos(count=2, side=32):
    noise = torch.fft.fft2(torch.randn(count, 3, side, side))
    return torch.fft.ifft2(noise * spectrum((side, side)).sqrt()).real.clamp(-1, 1)


def similarity(a, b):
    return np.mean([*map(ssim, a.numpy() / 2 + 0.5, b.numpy() / 2 + 0.5)])


@pytest.mark.parametrize("settings", METHODS)
def test_likeness_falls_steadily_with_strength(settings):
    y, strengths = photos(), [0, 0.05, 0.15, 0.3, 0.5, 0.75, 1]
    found = [similarity(translate(Smooth(), y, strength=s, **settings), y) for s in strengths]
    assert found[0] == 1 and found[2] > 0.8 and found[-1] < 0.6
    assert (np.diff(found) < 0).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"t0": 0.03},
        {"t0": 0},
        {"start": 0.05},
        {"t0": 0.03, "policy": 2},
        {"t0": 0.03, "steps": 99},
    ],
)
def test_a_low_t0_is_faithful(settings):
    y = photos()
    assert similarity(translate(Smooth(), y, **settings), y) > 0.8


@pytest.mark.parametrize("settings", METHODS[:3])
def test_a_larger_size_or_variance_is_as_faithful(settings):
    y = photos(8)
    usual = similarity(translate(Smooth(), y, **settings), y)
    assert similarity(translate(Smooth(), y, variance="large", **settings), y) > usual - 0.15
    y = photos(1, 96)
    assert similarity(translate(Smooth(), y, **settings), y) > usual - 0.1


@pytest.mark.parametrize("settings", [*METHODS, {"energies": [lambda x, *_: x.diff().abs().sum()]}])
def test_a_mask_changes_its_region_alone_and_leaves_no_seam(settings):
    y, mask = photos(8), torch.zeros(32, 32)
    mask[:, 13:] = 1
    masked, free = (translate(Smooth(), y, strength=0.8, mask=m, **settings) for m in (mask, None))
    assert torch.equal(masked[..., :13], y[..., :13])
    assert (masked - y)[..., 20:].std() > 0.7 * (free - y)[..., 20:].std()
    # Across the edge, the change differs no more between neighbours than it does with no mask.
    assert (masked - y)[..., 13].std() < 1.1 * (free - y).diff().std()


def test_the_same_noise_stops_flicker():
    frames = photos(1) + 0.02 * torch.randn(4, 3, 32, 32)
    steady, flickering = (
        translate(Smooth(), frames, same_noise=same).diff(dim=0).std() for same in (True, False)
    )
    assert steady < frames.diff(dim=0).std() < flickering / 4


@pytest.fixture
def seen(monkeypatch, tmp_path):
    """Coarse colours stand in for DINOv2. This counts the examples that it is shown."""
    counts = []

    def network(x):
        counts.append(0 if x.requires_grad else len(x))
        return F.adaptive_avg_pool2d(x.expand(-1, 3, -1, -1), 2).flatten(1)

    monkeypatch.setattr(examples, "_network", lambda hardware: network)
    monkeypatch.setattr(examples, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(examples, "_known", {})
    return counts


def lit(side):
    """A picture that is bright on its left (0) or its right (1)."""
    picture = np.full((40, 40, 3), 30, np.uint8)
    picture[:, 20 * side : 20 * side + 20] = 220
    return picture


@pytest.mark.parametrize("away", [None, [Image.fromarray(lit(1))]])
def test_toward_pulls_and_a_result_depends_on_no_other_input(seen, away):
    def leftness(x):
        return (x[..., :16] - x[..., 16:]).mean((1, 2, 3))

    y = photos(3)
    pulled = translate(Smooth(), y, toward=lit(0)[None], away=away)
    assert (leftness(pulled) > leftness(y) + 0.05).all()
    assert_close(translate(Smooth(), y[1:2], toward=lit(0)[None], away=away), pulled[1:2], 1e-4)
    as_tensor = torch.tensor(lit(0)).permute(2, 0, 1)[None] / 127.5 - 1
    assert (translate(Smooth(), y, toward=as_tensor, away=away) - pulled).abs().mean() < 0.01


def test_the_pull_stops_far_past_the_examples(monkeypatch):
    def pulled(place, sign):
        def likeness(clean):
            return place + sign * 1e-3 * (clean[..., :16] - clean[..., 16:]).mean((1, 2, 3))

        monkeypatch.setattr(few_steps, "likeness", lambda *_: likeness)
        return translate(Smooth(), y, toward="any")

    y = photos()
    short, nearly, past = ((pulled(at, 1) - pulled(at, -1)).std() for at in (0, 2.3, 2.7))
    assert short > 2 * nearly > past == 0


def test_a_folders_features_are_kept_until_it_changes(seen, tmp_path, photo_model):
    dogs, cats = write_pictures(tmp_path / "dogs", 3), write_pictures(tmp_path / "cats", 2)
    (dogs / "broken.png").write_bytes(b"no picture")

    def sample(out):
        examples._known.clear()  # as in a new process
        seen.clear()
        command = ["sample", cats, "--model", photo_model, "--toward", dogs, "--away", cats]
        cli(*command, "--batch-size", 1, "--steps", 3, "--out", tmp_path / out)
        return sum(seen), [p.read_bytes() for p in sorted((tmp_path / out).glob("*.png"))]

    (computed, first), (again, second) = sample("a"), sample("b")
    assert (computed, again) == (5, 0) and first == second
    smooth_picture(9).save(dogs / "new.png")
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(b"cut short")
    computed, third = sample("c")
    assert computed == 6 and third != first


@pytest.mark.parametrize(
    "toward, words",
    [([], "no examples"), (3, "folder or images"), ("missing", "missing"), ("", "toward")],
)
def test_bad_examples_are_named(seen, toward, words):
    with pytest.raises(InputError, match=words):
        translate(Smooth(), photos(1), toward=toward)


def test_a_latent_model_is_steered_too(seen):
    pytest.importorskip("diffusers")
    from latent_pipeline import latent_pipeline

    pipeline, picture = latent_pipeline(), np.array(smooth_picture(0, (32, 32)))
    mask = np.zeros((32, 32), bool)
    mask[:, 13:] = True
    assert np.array_equal(translate(pipeline, picture, strength=0), picture)
    left, right = (
        translate(pipeline, picture, mask=mask, steps=3, toward=lit(side), away=lit(1 - side))
        for side in (0, 1)
    )
    assert np.array_equal(left[:, :13], picture[:, :13]) and not np.array_equal(left, right)
