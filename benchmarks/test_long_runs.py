"""How whole commands' time and memory grow with their input."""

import numpy as np
from commands import COMMAND, measure
from support import save_random_model, write_pictures


def command(*arguments):
    """Its seconds and its peak MiB."""
    timing = measure(COMMAND, *arguments)
    return timing.seconds, timing.mebibytes


def test_many_pictures(tmp_path, toy, note):
    model = save_random_model(tmp_path / "model")
    for count in (10, 20) if toy else (1, 1000, 10_000):
        pictures = write_pictures(tmp_path / str(count), count)
        seconds, peak = command(
            "sample", pictures, "--model", model, "--out", tmp_path / f"{count}-out"
        )
        note(f"sample, {count} pictures of 16 px: {seconds:.1f} s, {peak:.0f} MiB")


def test_large_fields(tmp_path, toy, note):
    for side in (32,) if toy else (256, 512, 1024):
        np.save(
            path := tmp_path / f"{side}.npy",
            np.random.default_rng(0).normal(0, 0.03, (5, side, side)),
        )
        options = ("--model", "sdss-to-cfhtls", "--steps", 3, "--out", path.with_suffix(""))
        seconds, peak = command("sample", path, *options)
        note(f"sample, a five-band field of {side} px: {seconds:.1f} s, {peak:.0f} MiB")


def test_large_training_sets(tmp_path, toy, note):
    stamps = np.random.default_rng(0).normal(size=(100, 5, 128, 128)).astype(np.float32)
    for count in (100,) if toy else (400, 4000):
        path = tmp_path / f"{count}.npy"
        stack = np.lib.format.open_memmap(path, "w+", np.float32, (count, *stamps.shape[1:]))
        for start in range(0, count, len(stamps)):
            stack[start : start + len(stamps)] = stamps
        stack.flush()
        _, peak = command(
            "train", path, "--steps", 30, "--save-every", 30, "--out", path.with_suffix("")
        )
        note(f"train, {count} stamps ({path.stat().st_size / 2**20:.0f} MiB): {peak:.0f} MiB")
