"""The CPU's fused convolution, for the U-Net's own use: float32 and channels-last."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from sddm_fast.errors import InputError
from sddm_fast.ops import native, recycling
from sddm_fast.ops.native import plain

KEEP_SIZE, DOUBLE, HALVE = range(3)
# With fewer 4x4 tiles than this, the time goes to reading weights, and 2x2 tiles read less.
_FEWEST_LARGE_TILES = 16
_LANES = 16  # of the widest instruction set


class Activation(NamedTuple):
    """What is done to the input on its way in: silu(gain * group_norm(x) + shift)."""

    groups: int = 0  # 0 for no norm
    epsilon: float = 0.0
    gain: Tensor | None = None  # (C,) or (B, C)
    shift: Tensor | None = None
    silu: bool = False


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

    frozen = verified = False  # until Model.frozen has moved to frozen()

    @property
    def nbytes(self) -> int:
        return sum(form.nbytes for form in self._latest[1].values())

    def of(self, weight: Tensor, tile: int) -> Tensor:
        cpu, forms = native.BACKENDS["cpu"], self._forms(weight)
        if (cpu, tile) not in forms:
            sizes = {"tile": tile, "in_channels": weight.shape[1], "out_channels": weight.shape[0]}
            packed = weight.new_empty(cpu.target.packed_size(*sizes.values()))
            cpu.launch("pack_weights", weight, weight=plain(weight), packed=packed, **sizes)
            forms.setdefault((cpu, tile), packed)
        return forms[cpu, tile]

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


def _channels_last(x: Tensor) -> Tensor:
    return plain(x.permute(0, 2, 3, 1))


def fused_conv(
    sources: Sequence[Tensor],
    weight: Tensor,
    cache: PackedWeight,
    bias: Tensor,
    activation: Activation,
    resample: int = KEEP_SIZE,
    residual: Tensor | None = None,
    consume_residual: bool = False,
    double_residual: bool = False,
) -> Tensor:
    """conv(resample(activation(cat(sources)))) + bias + residual, for a 3x3 or 1x1 kernel.

    The bias is (C,) or (B, C). With `consume_residual` the result may overwrite the residual;
    with `double_residual` the residual is half the result's size.
    """
    if len(sources) > 1 and sources[0].shape[1] % _LANES:
        sources = [torch.cat(list(sources), dim=1)]
    first, *rest = map(_channels_last, sources)
    second = rest[0] if rest else None
    images, height, width, first_channels = first.shape
    out_channels, channels, kernel = weight.shape[:3]
    size = [(n, 2 * n, n // 2)[resample] for n in (height, width)]
    shape = (images, *size, out_channels)
    residual = None if residual is None else _channels_last(residual)
    zoom = 1 + double_residual
    residual_shape = residual is not None and tuple(
        n * factor for n, factor in zip(residual.shape, (1, zoom, zoom, 1), strict=True)
    )
    if (
        sum(source.shape[1] for source in sources) != channels
        or (second is not None and second.shape[:3] != first.shape[:3])
        or (residual is not None and residual_shape != shape)
        or (activation.groups and channels % activation.groups)
    ):
        raise InputError(f"{[tuple(x.shape) for x in sources]} does not fit this network's layer")

    large_tiles = images * -(-size[0] // 4) * -(-size[1] // 4)
    tile = 1 if kernel == 1 else 4 if large_tiles >= _FEWEST_LARGE_TILES else 2
    out = (
        residual
        if consume_residual and residual is not None and zoom == 1
        else recycling.empty(shape)
    )
    gain, shift = (
        None if row is None else plain(row.expand(images, channels))
        for row in (activation.gain, activation.shift)
    )
    native.BACKENDS["cpu"].launch(
        "conv",
        out,
        tile=tile,
        images=images,
        height=height,
        width=width,
        first=first,
        second=second,
        first_channels=first_channels,
        second_channels=channels - first_channels,
        groups=activation.groups,
        epsilon=activation.epsilon,
        gain=gain,
        shift=shift,
        silu=activation.silu,
        resample=resample,
        out_channels=out_channels,
        packed=cache.of(weight, tile),
        bias=plain(bias.expand(images, out_channels)),
        residual=residual,
        double_residual=double_residual,
        out=out,
    )
    return out.permute(0, 3, 1, 2)


def _convolved(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return fused_conv([x], weight, PackedWeight(), bias, Activation())


class DifferentiableConv(torch.autograd.Function):
    """A size-keeping convolution. Its input's gradient is one too; torch does the weights'."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolved(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x = of_weight = None
        if ctx.needs_input_grad[0]:
            turned = weight.flip(2, 3).transpose(0, 1)
            of_x = _convolved(gradient, turned, weight.new_zeros(len(turned)))
        if ctx.needs_input_grad[1]:
            padding = weight.shape[2] // 2
            of_weight = conv2d_weight(x, weight.shape, gradient, padding=padding)
        return of_x, of_weight, gradient.sum((0, 2, 3))
