"""The two demos. Their inputs are written into the report folder, and then treated like any."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw

from sddm_fast.errors import InputError
from sddm_fast.io.atomic import replacing
from sddm_fast.io.own import REPORT
from sddm_fast.jobs.job import Job
from sddm_fast.jobs.run import run_job
from sddm_fast.models.loading import SHIPPED

# Each is a list of (shape, colour, coordinates) on a 32x32 canvas, from the back to the front.
_SKY, _GRASS = ("rectangle", "#a9c6e0", (0, 0, 32, 32)), ("rectangle", "#6c8a45", (0, 17, 32, 32))
PAINTINGS: dict[str, list[tuple]] = {
    "car": [
        ("rectangle", "#66795a", (0, 0, 32, 32)),
        ("rectangle", "#9b9995", (0, 16, 32, 32)),
        ("ellipse", "#3a3a3a", (1, 21, 31, 27)),
        ("polygon", "#b8201e", (1, 23, 2, 16, 7, 14, 11, 8, 22, 8, 26, 14, 31, 17, 31, 23)),
        ("polygon", "#2f3c48", (9, 14, 12, 10, 21, 10, 24, 14)),
        ("ellipse", "#151515", (4, 19, 11, 26)),
        ("ellipse", "#151515", (21, 19, 28, 26)),
        ("ellipse", "#b5b5b5", (6, 21, 9, 24)),
        ("ellipse", "#b5b5b5", (23, 21, 26, 24)),
    ],
    "ship": [
        _SKY,
        ("rectangle", "#3a6184", (0, 21, 32, 32)),
        ("polygon", "#20252e", (1, 17, 31, 18, 29, 24, 5, 24)),
        ("rectangle", "#eeeeea", (9, 13, 27, 18)),
        ("rectangle", "#d8d8d4", (14, 10, 24, 13)),
        ("rectangle", "#a33d2a", (19, 6, 22, 10)),
    ],
    "horse": [
        ("rectangle", "#a7b58a", (0, 0, 32, 32)),
        _GRASS,
        ("ellipse", "#5e331b", (8, 10, 28, 19)),
        ("polygon", "#5e331b", (9, 16, 6, 9, 3, 12, 1, 10, 5, 4, 8, 4, 14, 11)),
        ("polygon", "#42220f", (9, 16, 13, 17, 11.5, 29, 9.5, 29)),
        ("polygon", "#42220f", (22, 16, 27, 15, 27, 29, 25, 29)),
    ],
    "truck": [
        _SKY,
        ("rectangle", "#85827d", (0, 22, 32, 32)),
        ("rectangle", "#242424", (2, 20, 30, 25)),
        ("rectangle", "#ecebe6", (11, 6, 31, 20)),
        ("polygon", "#1f4e9c", (1, 23, 1, 15, 4, 10, 11, 10, 11, 23)),
        ("polygon", "#1c2630", (3, 16, 5, 12, 9, 12, 9, 16)),
        ("ellipse", "#111111", (4, 21, 10, 27)),
        ("ellipse", "#111111", (22, 21, 28, 27)),
    ],
    "plane": [
        ("rectangle", "#7fa8d6", (0, 0, 32, 32)),
        ("polygon", "#3c434e", (12, 16, 19, 16, 25, 25, 22, 25)),
        ("polygon", "#4c5563", (13, 15, 19, 15, 21, 9, 19, 9)),
        ("polygon", "#283c66", (24, 15, 28, 8, 30, 8, 29, 16)),
        ("ellipse", "#30353d", (1, 14.5, 30, 19.5)),
        ("ellipse", "#eef0f2", (1, 13.5, 30, 17.5)),
    ],
    "bird": [
        ("rectangle", "#86a05c", (0, 0, 32, 32)),
        ("polygon", "#54402c", (0, 27, 32, 22, 32, 25, 0, 30)),
        ("polygon", "#2b2e36", (18, 17, 30, 24, 28, 26, 16, 22)),
        ("ellipse", "#dba538", (8, 10, 21, 23)),
        ("polygon", "#39404f", (13, 9, 20, 12, 25, 21, 15, 17)),
        ("ellipse", "#2b2e36", (7, 5, 15, 12)),
        ("polygon", "#1c1c1c", (8, 7, 3, 9, 8, 10)),
    ],
}
_ZOOM, _STRENGTH = 8, 0.7


def _paintings(job: Job) -> list[str]:
    folder = job.out / REPORT / "paintings"
    for name, shapes in PAINTINGS.items():
        if (folder / f"{name}.png").exists():
            continue
        picture = Image.new("RGB", (32 * _ZOOM, 32 * _ZOOM))
        for shape, colour, points in shapes:
            getattr(ImageDraw.Draw(picture), shape)([_ZOOM * p for p in points], fill=colour)
        with replacing(folder / f"{name}.png") as path:
            picture.save(path)
    if not job.model and job.settings.keys().isdisjoint(("t0", "start", "preset", "method")):
        # These paintings are so flat that the default leaves much of the paint.
        job = replace(job, settings={"strength": _STRENGTH} | job.settings)
    return run_job(
        replace(job, inputs=[folder], model=job.model or "google/ddpm-cifar10-32"),
        ("painting", "photo"),
    )


def _galaxies(job: Job) -> list[str]:
    stamps = SHIPPED / "galaxies.npz"
    with np.load(stamps) as pairs:
        truth = list(pairs["cfhtls"].astype(np.float32))
    job = replace(job, inputs=[stamps], key="sdss", model=job.model or "sdss-to-cfhtls")
    return run_job(job, ("SDSS", "ours"), {"truth": truth})


def run_demo(name: str, job: Job) -> list[str]:
    demos = {"paintings": _paintings, "galaxies": _galaxies}
    if name not in demos:
        raise InputError(f"--demo takes paintings or galaxies, not {name}")
    return demos[name](job)
