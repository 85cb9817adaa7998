"""python -m sddm_fast.train"""

from pathlib import Path
from typing import Annotated

import typer

from sddm_fast.command import Backend, Bands, Device, Key, Layout, application, comma_list, option
from sddm_fast.training.options import TrainOptions

MODEL, FIT = "Model", "Optimisation"


def train(
    target: Annotated[Path, typer.Argument(help="The images to learn: a folder or a stack.")],
    out: Annotated[Path, option("The run folder. Repeat the command to resume it.")],
    condition: Annotated[
        Path | None, option("Sources, paired by name or index: trains a paired model.")
    ] = None,
    classify: Annotated[
        Path | None, option("A second domain: trains EGSDE's extractor instead.")
    ] = None,
    preview: Annotated[Path | None, option("Sources to translate at each save.")] = None,
    init: Annotated[str | None, option("Fine-tune this model.", MODEL)] = None,
    preset: Annotated[str | None, option("tiny, small, base or s2c.", MODEL)] = None,
    prediction: Annotated[str | None, option("epsilon or v.", MODEL)] = None,
    residual: Annotated[bool | None, option("Model the target minus the condition.", MODEL)] = None,
    schedule: Annotated[str | None, option("linear or cosine.", MODEL)] = None,
    steps: Annotated[int | None, option("Optimiser steps.", FIT)] = None,
    batch_size: Annotated[int | None, option("Images at a time in each process.", FIT)] = None,
    accumulate: Annotated[int, option("Batches per step.", FIT)] = 1,
    learning_rate: Annotated[float | None, option("AdamW's, at its peak.", FIT)] = None,
    ema: Annotated[float, option("The weight average's final decay (0.9995).", FIT)] = 0.9995,
    moment_loss: Annotated[float, option("Weight of the block-moment loss (0).", FIT)] = 0.0,
    seed: Annotated[int, option("Fixes the whole run (0).", FIT)] = 0,
    save_every: Annotated[int | None, option("Steps between checkpoints.", FIT)] = None,
    augment: Annotated[
        str | None, option("none, flip (for photos) or turns (for the sky).", "Data")
    ] = None,
    size: Annotated[int | None, option("Resize pictures' shorter side to this.", "Data")] = None,
    crop: Annotated[int | None, option("The side of a training crop.", "Data")] = None,
    scale: Annotated[
        int | None, option("Unpaired: how many times coarser sources will be.", "Data")
    ] = None,
    bands: Bands = None,
    key: Key = None,
    condition_key: Annotated[str | None, option("--key for the condition.", "Data")] = None,
    layout: Layout = None,
    precision: Annotated[str | None, option("float32, bfloat16 or float16.", "Hardware")] = None,
    device: Device = "auto",
    backend: Backend = "auto",
) -> None:
    """Train a model of one domain for SDDM, or a paired model."""
    options = TrainOptions(**{**locals(), "bands": comma_list(bands)})

    from sddm_fast.training.trainer import Trainer

    Trainer(options).run()


if __name__ == "__main__":
    application(train)()
