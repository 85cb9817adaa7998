"""How this folder was made. It runs on commit a86e290 alone, and its files are never remade.

    PYTHONPATH=CHECKOUT:CHECKOUT/tests python make.py

| folder | what |
|---|---|
| `photos`, `sources`, `stamps` | the data |
| `picture-model`, `paired-model` | the models that the two runs end with |
| `outputs.npz` | those models' answers to `probe` |
| `picture-run`, `paired-run` | the same commands, stopped after step 4 of 8 |
| `picture-results`, `paired-results` | what `sample` wrote |
| `statistics.npz`, `*-scores.json` | what `evaluate` wrote; `dinov2` gave the features |
"""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from support import cli, smooth_picture, write_pictures

from sddm_fast import load_model
from sddm_fast.training.presets import PRESETS

TRAIN = {
    "picture": "train photos --preset small --size 16 --moment-loss 0.1",
    "paired": "train stamps/target.npy --condition stamps/source.npy --bands g,r --accumulate 2",
}
SHORT = "--steps 8 --save-every 4 --batch-size 4"
SAMPLE = {"picture": "sample sources --steps 4", "paired": "sample stamps/source.npy --steps 4"}
EVALUATE = {
    "picture": "--source sources --features dinov2 --dinov2-weights dinov2",
    "paired": "--source stamps/source.npy --target stamps/target.npy --bands g,r --aperture 1",
}


def narrow_presets():
    """The presets' networks at a size that a repository can hold."""
    changes = {"widths": (8, 8), "time_width": 8, "head_channels": 8}
    small, tiny = PRESETS["small"], PRESETS["tiny"]
    return mock.patch.dict(
        PRESETS,
        small=replace(small, unet=replace(small.unet, **changes, groups=2, dropout=0.1)),
        tiny=replace(tiny, unet=replace(tiny.unet, **changes)),
    )


def probe(folder):
    """A fixed image through the stored normalisation, the network and back."""
    model = load_model(folder)
    c = model.config
    image = torch.linspace(0, 1, c.channels * 256).reshape(1, c.channels, 16, 16)
    x = model.encode(image).repeat(1, 2 if c.condition_channels else 1, 1, 1)
    return model.decode(model(x, torch.tensor([300]))).numpy()


def main():
    from transformers import Dinov2Config, Dinov2Model

    from sddm_fast.training.trainer import Trainer

    os.chdir(Path(__file__).parent)
    write_pictures(Path("photos"), 4, (24, 16))
    smooth_picture(9, (160, 128)).save("photos/large.jpg")
    Path("sources").mkdir()
    for index in range(3):
        smooth_picture(20 + index, (20, 20)).save(f"sources/{index}.png")

    rng = np.random.default_rng(0)
    squared = ((np.indices((16, 16)) - 7.5) ** 2).sum(0)
    light = np.exp(-squared / rng.uniform(4, 20, (20, 1, 1, 1))) * rng.uniform(5, 50, (20, 2, 1, 1))
    source = light.reshape(20, 2, 8, 2, 8, 2).sum((3, 5)) + rng.normal(0, 2, (20, 2, 8, 8))
    Path("stamps").mkdir()
    np.save("stamps/target.npy", np.float32(light + rng.normal(0, 0.3, light.shape)))
    np.save("stamps/source.npy", np.float32(source))

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, patch_size=16)
    Dinov2Model(config).save_pretrained("dinov2")

    step = Trainer._step

    def stopping(self, batches):
        if self.state.step == 4:
            raise KeyboardInterrupt
        return step(self, batches)

    for kind, command in TRAIN.items():
        with narrow_presets():
            cli(*f"{command} {SHORT} --out {kind}-model".split())
            with mock.patch.object(Trainer, "_step", stopping):
                cli(*f"{command} {SHORT} --out {kind}-run".split(), code=130)
        shutil.rmtree(f"{kind}-model/report")
        os.remove(f"{kind}-model/state.safetensors")
        cli(*f"{SAMPLE[kind]} --model {kind}-model --out {kind}-results".split())
        more = "--target photos --save-statistics statistics.npz" * (kind == "picture")
        cli(*f"evaluate {kind}-results {EVALUATE[kind]} {more} --json {kind}-scores.json".split())
    np.savez("outputs.npz", **{kind: probe(f"{kind}-model") for kind in TRAIN})
    for pattern in ("*/.lock", "*-scores.png", "*-run/report/*.png"):
        for path in Path().glob(pattern):
            path.unlink()


if __name__ == "__main__":
    main()
