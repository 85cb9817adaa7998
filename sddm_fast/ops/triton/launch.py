from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def dense(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(map(dense, x))
    return x.resolve_neg().contiguous() if isinstance(x, Tensor) else x


def launch(kernel: Any, programs: int, *arguments: Any, warps: int = 4, **options: Any) -> None:
    """Runs on the first argument's device. Strided inputs are copied; outputs must be dense."""
    if programs:
        device = arguments[0].device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            kernel[(programs,)](*dense(arguments), num_warps=warps, num_stages=1, **options)


def run_time(*sizes: int) -> list[int]:
    """Positive sizes that no kernel is compiled anew for. `size_of` reads one.

    Triton specialises on an integer being 1 or a multiple of 16, and inside a tuple it cannot be
    told not to. A negative odd number is neither, and 32 bits hold it for sizes up to 2^30.
    """
    return [1 - 2 * size for size in sizes]


@triton.jit
def size_of(code: tl.tensor) -> tl.tensor:
    return ((-code) >> 1) + 1
