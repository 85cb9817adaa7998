"""A program takes a few blocks as a (blocks, pixels) tile, and a large block a chunk at a time.

Each statistic is its own sweep over the chunks. With one chunk, the usual case, the compiler merges
the sweeps' loads and the tile stays in registers.

The image's size is a run-time argument. Kernels are compiled for the side of square blocks, which
follows from the model and gives 16-byte loads; one general form serves all other blocks.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from sddm_fast.ops.triton.launch import run_time, size_of

_TILE, _CHUNK = 512, 1024  # pixels: the least for a program, and the most of one block at a time
_SMALL_CHUNK, _LARGE_BLOCK = 64, 3000  # in the general form


class Tiling(NamedTuple):
    sizes: tuple  # height, width, rows and columns, known at run time
    SIDE: tl.constexpr  # of equal square blocks, in fours; or 0
    WIDE: tl.constexpr  # the side, padded to a power of two
    CHUNK: tl.constexpr
    PER_PROGRAM: tl.constexpr  # blocks

    def warps(self, vectors: int = 1) -> int:
        """As few as hold the tile: within one warp, a sum needs no shared memory."""
        pixels = self.PER_PROGRAM.value * self.CHUNK.value
        return pixels // (512 if vectors <= 2 and self.SIDE.value else 128)


def tiling(x: Tensor, rows: int, columns: int, most: int = _CHUNK) -> tuple[Tiling, int]:
    """Also the number of programs."""
    images, channels, height, width = x.shape
    side, whole = height // rows, rows * columns == 1  # a whole plane has one form at any shape
    square = (height, width) == (rows * side, columns * side) and not whole
    if square and side % 4 == 0 and side <= most:
        wide = triton.next_power_of_2(side)
        chunk = min(wide * wide, most)
    else:
        side, wide = 0, 0
        chunk = most if whole or height * width > _LARGE_BLOCK * rows * columns else _SMALL_CHUNK
    per_program = max(_TILE // chunk, 1)
    form = map(tl.constexpr, (side, wide, chunk, per_program))
    programs = images * channels * triton.cdiv(rows * columns, per_program)
    return Tiling(tuple(run_time(height, width, rows, columns)), *form), programs


@triton.jit
def sizes_of(G: tl.tuple) -> tl.tuple:
    rows, columns = size_of(G.sizes[2]), size_of(G.sizes[3])
    if G.SIDE:  # a product, so that the compiler knows what it is a multiple of
        height, width = rows * G.SIDE, columns * G.SIDE
    else:
        height, width = size_of(G.sizes[0]), size_of(G.sizes[1])
    return height, width, rows, columns


@triton.jit
def block_count(G: tl.tuple) -> tl.tensor:
    return size_of(G.sizes[2]) * size_of(G.sizes[3])


@triton.jit
def chunks(G: tl.tuple) -> tl.tensor:
    """In the largest block."""
    if G.SIDE:
        count = tl.cdiv(G.SIDE * G.WIDE, G.CHUNK)
    else:
        height, width, rows, columns = sizes_of(G)
        count = tl.cdiv(tl.cdiv(height, rows) * tl.cdiv(width, columns), G.CHUNK)
    return count


@triton.jit
def _extent(index: tl.tensor, size: tl.tensor, count: tl.tensor) -> tl.tuple:
    start = (index.to(tl.int64) * size // count).to(tl.int32)
    return start, ((index + 1).to(tl.int64) * size // count).to(tl.int32) - start


@triton.jit
def place(program: tl.tensor, G: tl.tuple) -> tl.tuple:
    """A program's plane, and its blocks."""
    tiles = tl.cdiv(block_count(G), G.PER_PROGRAM)
    index = program % tiles * G.PER_PROGRAM + tl.arange(0, G.PER_PROGRAM)[:, None]
    return (program // tiles).to(tl.int64), blocks_at(index, G)


@triton.jit
def blocks_at(index: tl.tensor, G: tl.tuple) -> tl.tuple:
    """Columns of the blocks' index, whether they exist, top, left, height and width."""
    image_height, image_width, rows, columns = sizes_of(G)
    if G.SIDE:
        top, left = index // columns * G.SIDE, index % columns * G.SIDE
        height = tl.full(index.shape, G.SIDE, tl.int32)
        width = height
    else:
        top, height = _extent(index // columns, image_height, rows)
        left, width = _extent(index % columns, image_width, columns)
    return index, index < rows * columns, top, left, height, width


@triton.jit
def count_of(block: tl.tuple) -> tl.tensor:
    return (block[4] * block[5]).to(tl.float32)


@triton.jit
def coordinates(block: tl.tuple, chunk: tl.tensor, G: tl.tuple) -> tl.tuple:
    """A chunk's rows and columns in the plane, and which of them are in the block."""
    _, real, top, left, height, width = block
    index = tl.arange(0, G.CHUNK)[None, :]
    if G.SIDE:
        y, x = (chunk * G.CHUNK + index) // G.WIDE, index % G.WIDE
    else:
        y, x = (chunk * G.CHUNK + index) // width, (chunk * G.CHUNK + index) % width
    return top + y, left + x, real & (y < height) & (x < width)


@triton.jit
def offset(plane: tl.tensor, y: tl.tensor, x: tl.tensor, G: tl.tuple) -> tl.tensor:
    height, width, _, _ = sizes_of(G)
    return plane * (height * width) + (y * width + x)


@triton.jit
def pixels(plane: tl.tensor, block: tl.tuple, chunk: tl.tensor, G: tl.tuple) -> tl.tuple:
    """A chunk's offsets in the tensor, and its mask."""
    y, x, mask = coordinates(block, chunk, G)
    return offset(plane, y, x, G), mask


@triton.jit
def slots(plane: tl.tensor, block: tl.tuple, G: tl.tuple) -> tl.tuple:
    """The blocks' offsets in a (B, C, rows, columns) tensor, and their mask."""
    return plane * block_count(G) + block[0], block[1]


@triton.jit
def read(pointer: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer + at, mask, 0.0).to(tl.float32)


@triton.jit
def block_sum(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mask, values, 0.0), 1, keep_dims=True)
