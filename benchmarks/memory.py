"""Peak memory. On a CPU it is the process's, so what the kernels allocate themselves counts too."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch
from networks import network

from sddm_fast import translate


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_extra_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most memory in use during the call, over what was in use before it. Needs Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    result = call()
    peak = max(_status("VmHWM"), _status("VmRSS"))
    del result
    return peak - before


def translation_memory(backend: str, device: torch.device, toy: bool) -> tuple[int, int]:
    """A short translation's peak, and the transformed weights' share. For a process of its own."""
    model = network("adm_afhq", backend, device, toy)
    images = torch.rand(1, 3, model.config.size, model.config.size, device=device)
    peak = peak_extra_bytes(lambda: translate(model, images, steps=3, policy=1), device)
    return peak, sum(m.packed.nbytes for m in model.modules() if hasattr(m, "packed"))
