"""Images that break careless kernels."""

import torch

# (shape, grid): even, uneven, two-pixel blocks, one-row blocks, and a block larger than any chunk.
GEOMETRIES = [
    ((2, 1, 16, 32), (2, 2)),
    ((1, 2, 13, 19), (3, 4)),
    ((1, 1, 3, 8), (3, 4)),
    ((1, 1, 4, 37), (4, 1)),
    ((1, 1, 70, 41), (1, 1)),
    # Square blocks, which Triton compiles for: small, and larger than a chunk.
    ((2, 1, 16, 24), (2, 3)),
    ((1, 1, 36, 72), (1, 2)),
]
KINDS = ["normal", "large mean", "flat", "strided"]
# The spacing of each type's values near 1.
ROUNDING = {torch.float32: 2**-23, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def image(kind, shape):
    x = torch.randn(shape)
    if kind == "large mean":
        return x + 1000
    if kind == "flat":
        return torch.full(shape, 0.7)
    if kind == "strided":
        return torch.randn(*shape[:2], shape[3], 2 * shape[2]).mT[..., ::2, :]
    if kind == "unaligned":
        return torch.randn(x.numel() + 1)[1:].view(shape)
    return x


def each_block(height, width, grid):
    rows, columns = grid
    for i in range(rows):
        for j in range(columns):
            down = slice(i * height // rows, (i + 1) * height // rows)
            yield (..., i, j), (..., down, slice(j * width // columns, (j + 1) * width // columns))
