"""python -m sddm_fast.sample"""

from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from sddm_fast.command import Backend, Bands, Device, Key, Layout, application, comma_list, option
from sddm_fast.errors import InputError
from sddm_fast.io.terminal import say
from sddm_fast.jobs.job import Job
from sddm_fast.sampling.settings import Settings

BARE = "Bare checkpoints"
_HINTS = ("head_channels", "heads", "attention_order", "image_size", "schedule")
_FAILURES_SHOWN = 50


def sample(
    settings: Settings,
    inputs: Annotated[
        list[Path] | None, typer.Argument(help="Files and folders.", show_default=False)
    ] = None,
    model: Annotated[
        str, option("A run, hub id, folder, checkpoint, sdss-to-cfhtls or cfhtls.")
    ] = "",
    out: Annotated[
        Path | None, option("The folder for results. Repeat the command to finish it.")
    ] = None,
    demo: Annotated[
        bool, option("Run a demo: --demo, or --demo galaxies.", None, "--demo")
    ] = False,
    seed: Annotated[int, option("Names the noise (0).")] = 0,
    samples: Annotated[
        int, typer.Option(min=1, help="Draws per image, with their mean and spread.")
    ] = 1,
    trace: Annotated[
        bool, option("Record and plot SDDM's norms, weights and PNI.", None, "--trace")
    ] = False,
    size: Annotated[
        int | None, option("Pictures' shorter side; by default the model's.", "Data")
    ] = None,
    crop: Annotated[bool, option("Keep pictures' central square.", "Data", "--crop")] = False,
    key: Key = None,
    layout: Layout = None,
    bands: Bands = None,
    any_range: Annotated[
        bool, option("Accept values far from the training data's.", "Data", "--any-range")
    ] = False,
    batch_size: Annotated[
        int | None, option("By default, chosen to fit the memory.", "Hardware")
    ] = None,
    device: Device = "auto",
    backend: Backend = "auto",
    head_channels: Annotated[int | None, option("Channels per attention head (64).", BARE)] = None,
    heads: Annotated[int | None, option("Attention heads, instead.", BARE)] = None,
    attention_order: Annotated[str | None, option("legacy (the default) or new.", BARE)] = None,
    image_size: Annotated[int | None, option("The size it was trained at (256).", BARE)] = None,
    schedule: Annotated[str | None, option("linear (the default) or cosine.", BARE)] = None,
) -> None:
    """Translate pictures, arrays or FITS images."""
    given = {name: value for name, value in locals().items() if value is not None}
    if not demo and not (inputs and model and out):
        raise InputError("give INPUT, --model and --out, or try --demo")
    for name in ("size", "batch_size", "head_channels", "heads", "image_size"):
        if given.get(name, 1) < 1:
            raise InputError(f"--{name.replace('_', '-')} must be positive")
    demo_name = " ".join(map(str, inputs)) if inputs else "paintings"
    given |= {
        "out": out or Path("demo", demo_name),
        "inputs": inputs or [],
        "bands": comma_list(bands),
        "settings": settings.given(),
        "hints": {name: given[name] for name in _HINTS if name in given},
    }
    job = Job(**{field.name: given[field.name] for field in fields(Job) if field.name in given})

    from sddm_fast.jobs.demo import run_demo
    from sddm_fast.jobs.run import run_job

    failures = run_demo(demo_name, job) if demo else run_job(job)
    for line in failures[:_FAILURES_SHOWN]:
        say(f"error: {line}", error=True)
    if len(failures) > _FAILURES_SHOWN:
        say(f"... and {len(failures) - _FAILURES_SHOWN} more inputs failed", error=True)
    if failures:
        raise SystemExit(1)


if __name__ == "__main__":
    application(sample)()
