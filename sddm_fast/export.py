"""python -m sddm_fast.export"""

from pathlib import Path
from typing import Annotated

import typer

from sddm_fast.command import application, option
from sddm_fast.errors import InputError
from sddm_fast.io.terminal import say
from sddm_fast.start import importing


def export(
    model: Annotated[str, typer.Argument(help="Anything that --model takes.")],
    out: Annotated[Path, option("A new folder.")],
    compact: Annotated[
        bool, option("Our own format in float16, not diffusers'.", None, "--compact")
    ] = False,
) -> None:
    """Write a model and its card, as a diffusers pipeline or as a small folder to share."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty: use another --out")

    with importing():
        from sddm_fast.training.exporting import export_model

    export_model(model, out, compact)
    say(f"Wrote {out}. Add the data's source and a licence to its README.md before you share it")


if __name__ == "__main__":
    application(export)()
