"""A program takes a few blocks as a (blocks, pixels) tile, and a large block a chunk at a time.

Each statistic is its own sweep over the chunks. With one chunk, the usual case, the compiler merges
the sweeps' loads and the tile stays in registers.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

_TILE, _CHUNK = 512, 1024  # pixels: the least for a program, and the most of one block at a time


@dataclass(frozen=True)
class Tiling:
    """Known when a kernel is compiled."""

    height: int
    width: int
    rows: int
    columns: int
    even: bool
    in_fours: bool  # every chunk's rows start on a Philox call
    chunk_height: int
    chunk_width: int
    across: int  # chunks in a block's width
    chunks: int
    per_program: int  # blocks
    tiles: int  # programs per plane

    def programs(self, x: Tensor) -> int:
        return x.shape[0] * x.shape[1] * self.tiles

    def warps(self, vectors: int = 1) -> int:
        """As few as hold the tile: within one warp, a sum needs no shared memory."""
        pixels = self.per_program * self.chunk_height * self.chunk_width
        return pixels // (512 if vectors <= 2 and self.in_fours else 128)


def tiling(x: Tensor, rows: int, columns: int, most: int = _CHUNK) -> Tiling:
    height, width = x.shape[-2:]
    tall, wide = triton.cdiv(height, rows), triton.cdiv(width, columns)
    chunk_width = min(max(triton.next_power_of_2(wide), 4), most)
    chunk_height = min(max(triton.next_power_of_2(tall), 16 // chunk_width), most // chunk_width)
    across = triton.cdiv(wide, chunk_width)
    per_program = max(_TILE // (chunk_height * chunk_width), 1)
    return Tiling(
        *(height, width, rows, columns),
        even=height % rows == 0 and width % columns == 0,
        in_fours=width % (4 * columns) == 0 or (height, columns) == (1, 1),
        chunk_height=chunk_height,
        chunk_width=chunk_width,
        across=across,
        chunks=across * triton.cdiv(tall, chunk_height),
        per_program=per_program,
        tiles=triton.cdiv(rows * columns, per_program),
    )


@triton.jit
def bounds(block: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """Top, left, height and width."""
    row, column = block // G.columns, block % G.columns
    if G.even:
        height, width = (
            tl.zeros_like(block) + G.height // G.rows,
            tl.zeros_like(block) + G.width // G.columns,
        )
        top, left = row * (G.height // G.rows), column * (G.width // G.columns)
    else:
        top = (row.to(tl.int64) * G.height // G.rows).to(tl.int32)
        left = (column.to(tl.int64) * G.width // G.columns).to(tl.int32)
        height = ((row + 1).to(tl.int64) * G.height // G.rows).to(tl.int32) - top
        width = ((column + 1).to(tl.int64) * G.width // G.columns).to(tl.int32) - left
    return top, left, height, width


@triton.jit
def place(program: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """A program's plane, and its blocks as a column."""
    plane = (program // G.tiles).to(tl.int64)
    return plane, program % G.tiles * G.per_program + tl.arange(0, G.per_program)[:, None]


@triton.jit
def count_of(block: tl.tensor, G: tl.constexpr) -> tl.tensor:
    _, _, height, width = bounds(block, G)
    return (height * width).to(tl.float32)


@triton.jit
def coordinates(block: tl.tensor, chunk: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """A chunk's rows and columns in the plane, and which of them are in the block."""
    top, left, height, width = bounds(block, G)
    index = tl.arange(0, G.chunk_height * G.chunk_width)[None, :]
    y = chunk // G.across * G.chunk_height + index // G.chunk_width
    x = chunk % G.across * G.chunk_width + index % G.chunk_width
    return top + y, left + x, (block < G.rows * G.columns) & (y < height) & (x < width)


@triton.jit
def pixels(plane: tl.tensor, block: tl.tensor, chunk: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """A chunk's offsets in the tensor, and its mask."""
    y, x, mask = coordinates(block, chunk, G)
    return plane * (G.height * G.width) + (y * G.width + x), mask


@triton.jit
def slots(plane: tl.tensor, block: tl.tensor, G: tl.constexpr) -> tl.tuple:
    """The blocks' offsets in a (B, C, rows, columns) tensor, and their mask."""
    return plane * (G.rows * G.columns) + block, block < G.rows * G.columns


@triton.jit
def read(pointer: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer + at, mask, 0.0).to(tl.float32)


@triton.jit
def block_sum(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mask, values, 0.0), 1, keep_dims=True)
