"""What leaves a run: its log, and its exported model."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from huggingface_hub import ModelCard
from released.make import narrow_presets
from skies import noise, train
from support import cli, write_pictures


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(Path("photos"), 3)
    with narrow_presets():
        yield


def test_tensorboard_gets_losses_and_previews():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train("photos --log-with tensorboard", 3)
    events = EventAccumulator("run/report/sddm_fast").Reload()
    assert [event.step for event in events.Scalars("loss/training")] == [1, 2, 3]
    assert [event.step for event in events.Scalars("loss/validation")] == [3]
    assert [event.step for event in events.Images("preview")] == [3]


def test_wandb_gets_one_record_for_a_resumed_run(monkeypatch):
    import accelerate.tracking

    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "[logging]" in train("photos --log-with wandb", code=1)
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock())
    monkeypatch.setattr(
        accelerate.tracking, "get_available_trackers", lambda: [accelerate.utils.LoggerType.WANDB]
    )
    train("photos --log-with wandb", 1), train("photos --log-with wandb", 2)
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == second["id"] and second["resume"] == "allow"
    logged = wandb.init.return_value.log.call_args_list
    assert [call.kwargs["step"] for call in logged if "loss/training" in call.args[0]] == [1, 2]
    assert wandb.init.return_value.finish.call_count == 2


def test_export_writes_a_model_card(photo_model):
    cli("export", photo_model, "--out", "pipeline")
    card = ModelCard.load("pipeline/README.md")
    assert card.data.library_name == "diffusers" and "--model pipeline" in card.text

    np.save("stamps.npy", noise(5, 2, 16, 16))
    np.save("coarse.npy", noise(5, 2, 8, 8))
    train("stamps.npy --condition coarse.npy --bands <b>,[r|x]", 2)
    assert "cannot hold" in cli("export", "run", "--out", "small", code=1)
    cli("export", "run", "--out", "small", "--compact")
    card = ModelCard.load("small/README.md")
    assert card.data.pipeline_tag == "image-to-image"
    for row in (r"bands | \<b\>, \[r\|x\]", "steps | 2", "images | 5", "2 times as wide"):
        assert row in card.text
