"""The examples, and the experiments at toy size."""

import re

import numpy as np
import torch
from support import ROOT, finish, python, save_random_model, smooth_picture, write_pictures


def test_a_custom_energy_lowers_itself(hub_model):
    output = finish(python(ROOT / "examples/custom_energy.py"))
    free, pulled = map(float, re.findall(r"distance ([\d.]+)", output))
    assert pulled < 0.7 * free


def test_a_flow_matching_network_plugs_in():
    output = finish(python(ROOT / "examples/flow_matching.py"))
    source, result = map(float, re.findall(r"columns ([\d.]+)", output))
    assert result < 0.7 * source


def test_table1_at_toy_size(tmp_path, inception_weights):
    from table1 import ROWS, table1

    from sddm_fast.training.options import TrainOptions
    from sddm_fast.training.trainer import Trainer

    cats, dogs = (write_pictures(tmp_path / name, 2, (32, 32)) for name in ("cats", "dogs"))
    model, extractor = str(save_random_model(tmp_path / "model", size=32)), tmp_path / "extractor"
    Trainer(TrainOptions(dogs, extractor, classify=cats, preset="tiny", steps=1)).run()
    table1(cats, dogs, model, tmp_path / "out", str(extractor), str(inception_weights), 0.005)
    rows = (tmp_path / "out" / "table1.md").read_text(encoding="utf-8").splitlines()
    assert rows[0] == "|  | calls | FID | SSIM |"
    assert [row.split(" | ")[0][2:] for row in rows[2:-2]] == list(ROWS)


def test_the_cat_experiment_compares_with_the_long_schedule(tmp_path, photo_model, monkeypatch):
    import cat_to_dog

    for name in ("train_cat", "train_dog", "test_dog"):
        np.savez(tmp_path / name, images=[np.array(smooth_picture(i)) for i in range(4)])

    def pooled(images):
        return torch.nn.functional.avg_pool2d(torch.tensor(np.array(images)), 8).flatten(1).numpy()

    monkeypatch.setattr(cat_to_dog.Study, "network", staticmethod(pooled))
    cat_to_dog.cat_to_dog(tmp_path, tmp_path / "out", ["search"], 3, 3, str(photo_model), 1)
    table = (tmp_path / "out" / "search.md").read_text(encoding="utf-8")
    assert "| 104 |" in table and "change in KD" in table and "nan" not in table
