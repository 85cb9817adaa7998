"""Images as (..., rows, y, columns, x), so that a block's statistics broadcast over its pixels."""

import torch
from torch import Tensor

from sddm_fast.ops.constants import statistics_dtype


class Blocks:
    """Where the grid does not divide the image, blocks are padded and `sum` skips the padding."""

    def __init__(self, x: Tensor, rows: int, columns: int) -> None:
        self.height, self.width = x.shape[-2:]
        self.rows, self.columns = rows, columns
        self.dtype = statistics_dtype(x)
        self.even = self.height % rows == 0 and self.width % columns == 0
        self.count: Tensor | int = (self.height // rows) * (self.width // columns)
        if not self.even:
            self._ys, inside_y, self._y_slots = _axis(self.height, rows, x.device)
            self._xs, inside_x, self._x_slots = _axis(self.width, columns, x.device)
            self._inside = inside_y[:, :, None, None] & inside_x
            self.count = self._inside.sum((1, 3), keepdim=True).to(self.dtype)

    def split(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        if not self.even:
            x = x.index_select(-2, self._ys).index_select(-1, self._xs)
        return x.unflatten(-1, (self.columns, -1)).unflatten(-3, (self.rows, -1))

    def join(self, x: Tensor) -> Tensor:
        x = x.flatten(-2).flatten(-3, -2)
        return x if self.even else x.index_select(-2, self._y_slots).index_select(-1, self._x_slots)

    def per_block(self, values: Tensor) -> Tensor:
        """(..., rows, columns), made to broadcast."""
        return values.to(self.dtype)[..., :, None, :, None]

    def sum(self, x: Tensor) -> Tensor:
        # Down the columns first: adding whole rows is what vectorises.
        x = x if self.even else torch.where(self._inside, x, 0)
        return x.sum(-3, keepdim=True).sum(-1, keepdim=True)

    def mean(self, x: Tensor) -> Tensor:
        return self.sum(x) / self.count


def _axis(size: int, blocks: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The pixel in each padded slot, which slots are real, and each pixel's slot."""
    longest = -(-size // blocks)
    edges = torch.arange(blocks + 1, device=device) * size // blocks
    pixels = edges[:-1, None] + torch.arange(longest, device=device)
    index = torch.arange(size, device=device)
    block = ((index + 1) * blocks - 1) // size
    slots = block * longest + index - edges[block]
    return pixels.minimum(edges[1:, None] - 1).flatten(), pixels < edges[1:, None], slots
