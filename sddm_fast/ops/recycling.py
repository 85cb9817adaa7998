"""Reuses large CPU tensors' memory.

The allocator gives such blocks back to the system, which zeroes them again on their next use: a
tenth of a network call at 256 px.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_LEAST_VALUES = 2**19
_spare: ContextVar[dict[int, list[Tensor]] | None] = ContextVar("spare", default=None)


@contextmanager
def recycling() -> Iterator[None]:
    token = _spare.set(defaultdict(list))
    try:
        yield
    finally:
        _spare.reset(token)


def empty_maps(images: int, channels: int, height: int, width: int) -> Tensor:
    """Uninitialised float32 maps, channels-last."""
    shape = (images, channels, height, width)
    strides = (height * width * channels, 1, width * channels, channels)
    spare, count = _spare.get(), images * strides[0]
    if spare is None or count < _LEAST_VALUES:
        return torch.empty_strided(shape, strides, dtype=torch.float32, device="cpu")
    block = (
        spare[count].pop()
        if spare[count]
        else torch.empty(count, dtype=torch.float32, device="cpu")
    )
    # The array lives exactly as long as any view of the tensor that is made from it.
    lease = block.numpy()
    weakref.finalize(lease, spare[count].append, block)
    return torch.from_numpy(lease).as_strided(shape, strides)
