"""What commit a86e290 stored still opens whole. make.py says what each file is."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from released import make
from safetensors.torch import load_file
from skies import contents
from support import assert_close, cli, smooth_picture

HERE = Path(__file__).parent
each_kind = pytest.mark.parametrize("kind", make.TRAIN)


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE, tmp_path / "released"))
    with make.narrow_presets():
        yield


@each_kind
def test_a_model_gives_the_same_answers(kind):
    np.testing.assert_allclose(make.probe(f"{kind}-model"), np.load("outputs.npz")[kind], atol=1e-5)
    cli(*f"{make.SAMPLE[kind]} --model {kind}-model --out new".split())


@each_kind
def test_a_run_resumes_to_the_same_weights(kind):
    for index in range(6):  # a format that the run could not read
        smooth_picture().save(f"photos/{index}.gif")
    assert "from step 4" in cli(*f"{make.TRAIN[kind]} {make.SHORT} --out {kind}-run".split())
    found, wanted = (load_file(f"{kind}-{name}/model.safetensors") for name in ("run", "model"))
    before = load_file(HERE / f"{kind}-run/model.safetensors")
    assert max((wanted[name] - before[name]).abs().max() for name in wanted) > 1e-3
    for name in wanted:
        assert_close(found[name], wanted[name], 2e-5)
    np.testing.assert_allclose(make.probe(f"{kind}-run"), np.load("outputs.npz")[kind], atol=1e-4)
    history = json.loads(Path(f"{kind}-run/report/losses.json").read_text())["history"]
    assert [entry["step"] for entry in history] == list(range(1, 9))


@each_kind
def test_results_get_the_stored_scores(kind):
    before = contents(f"{kind}-results")
    more = "--target statistics.npz" * (kind == "picture")
    cli(*f"evaluate {kind}-results {make.EVALUATE[kind]} {more} --json new.json".split())
    found, wanted = (json.loads(Path(f).read_text()) for f in ("new.json", f"{kind}-scores.json"))
    assert found["count"] == wanted["count"]
    for name, interval in wanted["intervals"].items():
        assert found[name] == pytest.approx(wanted[name], rel=1e-3, abs=1e-6), name
        assert found["intervals"][name] == pytest.approx(interval, rel=1e-3, abs=1e-6), name
    assert contents(f"{kind}-results") == before
