"""What every backend agrees on. csrc/core/ holds the same values for the compiled ones."""

import torch

MAX_VECTORS = 8  # the drift and seven pulls
VARIANCE_FLOOR = 1e-5
FLATNESS = 1e-6
NEGLIGIBLE_TANGENT = 1e-5

# What the step kernel restricts to.
NO_MANIFOLD, MEANS, MOMENTS = range(3)

# Philox streams.
START_STREAM, STEP_STREAM, SOURCE_STREAM = range(3)


def statistics_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32
