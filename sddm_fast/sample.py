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

STEPS, GUIDE, BARE = "Steps", "Guidance", "Bare checkpoints"
_HINTS = ("head_channels", "heads", "attention_order", "image_size", "schedule")
_FAILURES_SHOWN = 50


def _grid(text: str) -> tuple[int, int]:
    parts = text.replace("x", ",").split(",")
    if len(parts) > 2 or not all(part.isdecimal() for part in parts):
        raise InputError(f"--grid takes a number or ROWSxCOLUMNS, not {text}")
    return int(parts[0]), int(parts[-1])


def sample(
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
    method: Annotated[
        str | None, option("sddm (the default), sdedit, ilvr, egsde or plain.")
    ] = None,
    preset: Annotated[
        str | None, option("paper: 100 steps, T0 = 0.5, grid 16, large variance.")
    ] = None,
    seed: Annotated[int, option("Names the noise (0).")] = 0,
    samples: Annotated[
        int, typer.Option(min=1, help="Draws per image, with their mean and spread.")
    ] = 1,
    trace: Annotated[
        bool, option("Record and plot SDDM's norms, weights and PNI.", None, "--trace")
    ] = False,
    steps: Annotated[int | None, option("Timesteps visited.", STEPS)] = None,
    t0: Annotated[
        float | None, option("Where guidance ends, from 0 to 1. Lower is more faithful.", STEPS)
    ] = None,
    start: Annotated[float | None, option("The first timestep, from 0 to 1.", STEPS)] = None,
    spacing: Annotated[float | None, option("Above 1, steps crowd towards the end.", STEPS)] = None,
    eta: Annotated[float | None, option("From 0 (DDIM) to 1 (DDPM).", STEPS)] = None,
    variance: Annotated[str | None, option("small, large or learned.", STEPS)] = None,
    order: Annotated[int | None, option("1 or 2.", STEPS)] = None,
    manifold: Annotated[str | None, option("moments, means, lowpass or none.", GUIDE)] = None,
    grid: Annotated[str | None, option("Blocks a side, or ROWSxCOLUMNS.", GUIDE)] = None,
    policy: Annotated[
        int | None, option("Refine 1: never, 2: every guided step, 3: the last.", GUIDE)
    ] = None,
    refinements: Annotated[int | None, option("Rounds, where the policy refines.", GUIDE)] = None,
    combination: Annotated[str | None, option("min-norm or sum.", GUIDE)] = None,
    step_size: Annotated[float | None, option("The paper's λ (1).", GUIDE)] = None,
    lambda1: Annotated[
        float | None, option("The paper's λ₁ (25). Larger weakens the energies.", GUIDE)
    ] = None,
    energy: Annotated[
        list[str] | None, option("feature, realism, faithfulness or none; repeatable.", GUIDE)
    ] = None,
    extractor: Annotated[
        str | None, option("The domain classifier for the realism energy.", GUIDE)
    ] = None,
    filters: Annotated[
        str | None, option("An .npz of filters and bias for the feature energy.", GUIDE)
    ] = None,
    lowpass: Annotated[
        int | None, option("Pixels that the low-pass filter keeps (8).", GUIDE)
    ] = None,
    size: Annotated[
        int | None, option("Pictures' shorter side; by default the model's.", "Data")
    ] = None,
    crop: Annotated[bool, option("Keep pictures' central square.", "Data", "--crop")] = False,
    scale: Annotated[
        int | None, option("Upsample by this; by default the model's factor.", "Data")
    ] = None,
    key: Key = None,
    layout: Layout = None,
    bands: Bands = None,
    any_range: Annotated[
        bool, option("Accept values far from the training data's.", "Data", "--any-range")
    ] = False,
    batch_size: Annotated[
        int | None, option("By default, chosen to fit the memory.", "Hardware")
    ] = None,
    tile: Annotated[
        int | None, option("The largest side that the network sees at once.", "Hardware")
    ] = None,
    precision: Annotated[
        str | None, option("The network's: float32, bfloat16 or float16.", "Hardware")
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
    settings = {field.name: given[field.name] for field in fields(Settings) if field.name in given}
    if grid:
        settings["grid"] = _grid(grid)
    if energy:
        settings["energies"] = [name for name in energy if name != "none"]
    demo_name = " ".join(map(str, inputs)) if inputs else "paintings"
    given |= {
        "out": out or Path("demo", demo_name),
        "inputs": inputs or [],
        "bands": comma_list(bands),
        "settings": settings,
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
