"""python -m sddm_fast.export"""

from pathlib import Path
from typing import Annotated

import typer

from sddm_fast.command import application, option
from sddm_fast.errors import InputError
from sddm_fast.io.terminal import say


def export(
    model: Annotated[str, typer.Argument(help="Anything that --model takes.")],
    out: Annotated[Path, option("A new folder.")],
    compact: Annotated[
        bool, option("Our own format in float16, not diffusers'.", None, "--compact")
    ] = False,
) -> None:
    """Write a model as a diffusers pipeline, or as a small folder to share."""
    import torch

    from sddm_fast.models.formats import diffusers, run
    from sddm_fast.models.loading import load_model
    from sddm_fast.models.unet import UNet

    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty: use another --out")
    loaded = load_model(model)
    assert isinstance(loaded.network, UNet)
    if compact:
        run.save(out, loaded.network, loaded.config, torch.float16)
    else:
        diffusers.save(out, loaded.network, loaded.config)
    say(f"Wrote {out}")


if __name__ == "__main__":
    application(export)()
