"""Winograd's transformed weights, kept for as long as they match the originals."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from sddm_fast.ops import native, recycling
from sddm_fast.ops.native import plain

_checked: ContextVar[dict["PackedWeight", dict] | None] = ContextVar("checked", default=None)


@contextmanager
def frozen() -> Iterator[None]:
    """While this thread's weights do not change: each is checked once, and memory is reused."""
    if _checked.get() is not None:
        yield
        return
    token = _checked.set({})
    try:
        with recycling.recycling():
            yield
    finally:
        _checked.reset(token)


class PackedWeight:
    """A convolution's weights in each form that has been asked for. Threads may share it.

    A form is never written again. New weights get a new table of forms.
    """

    def __init__(self) -> None:
        self._latest: tuple[tuple, dict[tuple, Tensor]] = ((), {})

    def __reduce__(self) -> tuple:
        return PackedWeight, ()  # a copy packs for itself

    @property
    def nbytes(self) -> int:
        return sum(form.nbytes for form in self._latest[1].values())

    def of(self, weight: Tensor, tile: int, resample: int, turned: bool) -> Tensor:
        cpu, forms = native.BACKENDS["cpu"], self._forms(weight)
        purpose = (cpu, tile, resample, turned)
        if purpose not in forms:
            outputs, inputs = weight.shape[:2]
            outputs, inputs = (inputs, outputs) if turned else (outputs, inputs)
            packed = weight.new_empty(cpu.target.packed_size(tile, resample, inputs, outputs))
            cpu.launch(
                "pack_weights",
                weight,
                tile=tile,
                resample=resample,
                in_channels=inputs,
                out_channels=outputs,
                weight=plain(weight),
                turned=turned,
                packed=packed,
            )
            forms.setdefault(purpose, packed)
        return forms[purpose]

    def _forms(self, weight: Tensor) -> dict[tuple, Tensor]:
        checked = _checked.get()
        if checked is not None and self in checked:
            return checked[self]
        # Writes through .data and fused optimisers leave no trace but the values themselves.
        values, checksum = plain(weight), native.BACKENDS["cpu"].target.checksum
        state = (weight.shape, checksum(values.data_ptr(), values.numel(), torch.get_num_threads()))
        known, forms = self._latest
        if known != state:
            self._latest = _, forms = state, {}
        if checked is not None:
            checked[self] = forms
        return forms
