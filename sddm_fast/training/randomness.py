"""torch's layers draw from its default generator. They get ours, and the user's is put back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

HOST = torch.device("cpu")


@contextmanager
def drawing_from(state: Tensor, device: torch.device = HOST) -> Iterator[None]:
    """`state` is a host generator's."""
    with torch.random.fork_rng([] if device == HOST else [device], device_type=device.type):
        torch.set_rng_state(state)
        if device != HOST:
            own = torch.Generator(device).manual_seed(int(torch.randint(2**62, ())))
            torch.get_device_module(device).set_rng_state(own.get_state(), device)
        yield
