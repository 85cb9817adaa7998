from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor


def dense(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(map(dense, x))
    return x.resolve_neg().contiguous() if isinstance(x, Tensor) else x


def launch(kernel: Any, programs: int, *arguments: Any, warps: int = 4, **options: Any) -> None:
    """Runs on the first argument's device. Strided inputs are copied; outputs must be dense."""
    if programs:
        device = arguments[0].device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            kernel[(programs,)](*dense(arguments), num_warps=warps, num_stages=1, **options)
