"""Cuts the missing images into batches. The cut does not depend on the number of processes."""

from collections.abc import Iterator
from itertools import groupby

import psutil
import torch

from sddm_fast.jobs.ledger import Entry
from sddm_fast.models.model import Model
from sddm_fast.models.unet import UNet

Batch = list[tuple[Entry, range]]

_ENOUGH_PIXELS = {"cpu": 16 * 32**2, "cuda": 16 * 256**2}  # more at a time gains no speed
_LIVE_MAPS = 16  # full-size feature maps' worth of memory in a network call, with a margin


def pixel_budget(model: Model) -> int:
    """How many pixels a batch may hold: enough to keep the device busy, in half its free memory."""
    device, network = model.device, model.network
    assert device is not None and isinstance(network, UNet)
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available
    fitting = free // 2 // (4 * _LIVE_MAPS * network.config.widths[0])
    return min(fitting, _ENOUGH_PIXELS["cuda" if on_gpu else "cpu"])


def make_batches(
    entries: list[Entry], scale: int, budget: int, batch_size: int | None
) -> Iterator[Batch]:
    def shape_of(entry: Entry) -> tuple[int, ...]:
        return entry.stack.shape

    for shape, alike in groupby(sorted(entries, key=shape_of), shape_of):
        size = batch_size or max(budget // (shape[1] * shape[2] * scale**2), 1)
        batch: Batch = []
        room = size
        for entry in alike:
            for span in entry.missing:
                while span:
                    batch.append((entry, span[:room]))
                    span, room = span[room:], room - len(span[:room])
                    if not room:
                        yield batch
                        batch, room = [], size
        if batch:
            yield batch
