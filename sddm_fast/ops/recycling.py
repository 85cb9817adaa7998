"""Reuses large CPU tensors' memory.

The allocator gives such blocks back to the system, which zeroes them again on their next use: a
tenth of a network call at 256 px.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_LEAST_VALUES = 2**21
_spare: ContextVar[dict[int, list[Tensor]] | None] = ContextVar("spare", default=None)


@contextmanager
def recycling() -> Iterator[None]:
    token = _spare.set(defaultdict(list))
    try:
        yield
    finally:
        _spare.reset(token)


def empty(shape: Sequence[int]) -> Tensor:
    spare, count = _spare.get(), math.prod(shape)
    if spare is None or count < _LEAST_VALUES:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    block = (
        spare[count].pop()
        if spare[count]
        else torch.empty(count, dtype=torch.float32, device="cpu")
    )
    # The array lives exactly as long as any view of the tensor that is made from it.
    lease = block.numpy()
    weakref.finalize(lease, spare[count].append, block)
    return torch.from_numpy(lease).view(*shape)
