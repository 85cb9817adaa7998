"""A whole SDDM translation at 256 px, with the architecture of afhq_dog_4m.pt."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from memory import translation_memory
from networks import network, smooth_pictures

from sddm_fast import translate
from sddm_fast.models.model import Model

_results = {}


@pytest.mark.parametrize(
    "contender", ["ours", "eager", "eager channels-last", "compiled", "ours, paper preset"]
)
def test_translation(contender, timed, device, toy, note):
    on_gpu = device.type == "cuda"
    model = network("adm_afhq", "auto" if "ours" in contender else "reference", device, toy)
    if contender in ("eager channels-last", "compiled"):
        model.network.to(memory_format=torch.channels_last).channels_last = True
    if contender == "compiled":
        compiled = torch.compile(model.network, dynamic=False, options={"freezing": not on_gpu})
        model = Model(compiled, model.config, "reference")
    images = smooth_pictures(16 if on_gpu else 1, model.config.size).to(device)
    settings = {"precision": "bfloat16" if on_gpu else "float32"}
    settings |= {"preset": "paper"} if "paper" in contender else {}
    calls = []

    def run():
        calls.clear()
        return translate(model, images, on_step=calls.append, **settings)

    if on_gpu:  # a shape's second run records the graph
        run()
    else:  # compiles, transforms the weights and warms the heap, in a call or two
        translate(model, images, steps=3, policy=1)
    rounds = 1 if on_gpu or "paper" in contender else 3
    _results[contender] = result = timed("translation", contender, run, rounds, warm_up=on_gpu)
    note(f"translation, {contender}: {len(calls)} network calls")
    assert result.isfinite().all()
    if "ours" not in contender and "ours" in _results:
        difference = (result - _results["ours"]).abs().mean()
        note(f"translation, {contender}: differs from ours by {difference:.1e} on average")
        assert difference < (0.1 if on_gpu else 1e-3)


def test_peak_memory(device, toy, note):
    found = {}
    for backend in ("reference", "auto"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            found[backend] = fresh.submit(translation_memory, backend, device, toy).result()
    (eager, _), (ours, packed) = found.values()
    note(
        f"translation's peak memory over the loaded model: eager {eager / 2**20:.0f} MiB, "
        f"ours {ours / 2**20:.0f} MiB, of which {packed / 2**20:.0f} MiB are transformed weights"
    )
    assert toy or device.type == "cuda" or ours <= eager + packed
