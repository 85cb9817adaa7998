"""Channels-last feature maps, (B, H, W, C). A program takes a part of an image's pixels and a strip
of its channels, so that even one image fills the GPU."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sddm_fast.ops.constants import span_of
from sddm_fast.ops.triton.blocks import read
from sddm_fast.ops.triton.launch import run_time, size_of

_TILE = 2048  # values at a time


class Parts(NamedTuple):
    pixels: int  # these four are known at run time
    width: int
    span: int  # pixels in a part
    vectors: int  # in a pixel
    VECTOR: tl.constexpr  # channels in one load
    TALL: tl.constexpr  # a tile's pixels
    WIDE: tl.constexpr  # and channels


def parts_of(x: Tensor, shrink: int = 1, beside: int = 0) -> tuple[Parts, int]:
    """Also the number of programs. Loads stay aligned in a map that has `beside` more channels."""
    images, height, width, channels = x.shape
    pixels = height * width // shrink**2
    vector, wide = math.gcd(channels, beside, 8), min(triton.next_power_of_2(channels), 64)
    span, tall = span_of(pixels), min(_TILE // wide, span_of(1))
    sizes = run_time(pixels, width // shrink, span, channels // vector)
    parts = Parts(*sizes, *map(tl.constexpr, (vector, tall, wide)))
    return parts, images * triton.cdiv(pixels, span) * triton.cdiv(channels, wide)


@triton.jit
def channels_of(P: tl.tuple) -> tl.tensor:
    return size_of(P.vectors) * P.VECTOR


@triton.jit
def place(P: tl.tuple) -> tl.tuple:
    """The program's image, its part, and its channels as a row."""
    strips, count = tl.cdiv(channels_of(P), P.WIDE), tl.cdiv(size_of(P.pixels), size_of(P.span))
    index = tl.program_id(0) // strips
    channel = tl.program_id(0) % strips * P.WIDE + tl.arange(0, P.WIDE)[None, :]
    return (index // count).to(tl.int64), index % count, channel


@triton.jit
def part_size(P: tl.tuple) -> tl.tensor:
    return tl.minimum(size_of(P.pixels) - place(P)[1] * size_of(P.span), size_of(P.span))


@triton.jit
def tile(first: tl.tensor, P: tl.tuple) -> tl.tuple:
    """The pixels from the part's `first` on, as a column, and the tile's mask."""
    _, part, channel = place(P)
    index = first + tl.arange(0, P.TALL)[:, None]
    return part * size_of(P.span) + index, (index < part_size(P)) & (channel < channels_of(P))


@triton.jit
def offsets(pixel: tl.tensor, P: tl.tuple) -> tl.tensor:
    image, _, channel = place(P)
    return (image * size_of(P.pixels) + pixel) * channels_of(P) + channel


@triton.jit
def lane(table: tl.tensor, stride: tl.tensor, P: tl.tuple) -> tl.tensor:
    """This program's entries of a table that has a row for each image."""
    image, _, channel = place(P)
    return read(table, image * stride + channel, channel < channels_of(P))


@triton.jit
def store_sums(sums: tl.tensor, first: tl.tensor, second: tl.tensor, P: tl.tuple) -> None:
    """Into (B, parts, 2, C)."""
    _, _, channel = place(P)
    at = (tl.program_id(0) // tl.cdiv(channels_of(P), P.WIDE)).to(tl.int64) * 2 * channels_of(
        P
    ) + channel
    tl.store(sums + at, first, channel < channels_of(P))
    tl.store(sums + at + channels_of(P), second, channel < channels_of(P))
