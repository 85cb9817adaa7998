"""Which backends can run, and which one a call gets."""

import importlib
import importlib.util
import os
from typing import Any

import torch

from sddm_fast.errors import InputError
from sddm_fast.ops import native, reference

NAMES = ("reference", "cpu", "triton", "cuda")
# The CUDA backend has the manifold's ops; the network's and the energy's come from Triton.
NOT_IN_CUDA = ("feature_moments", "feature_pull", "group_norm_silu")
PREFERRED = {"cuda": ("triton", "cuda"), "cpu": ("cpu",)}  # by "auto", before the reference
FAILED: set[tuple[str, torch.device]] = set()  # a self-check, so "auto" takes them no more
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def obstacle(backend: str, device_type: str) -> str | None:
    """Why the backend cannot run on such a device, or None if it can."""
    if backend == "reference":
        return None
    if backend == "triton":
        if not _HAS_TRITON:
            return "Triton is not installed"
        runs = device_type == "cuda" or (device_type == "cpu" and interpreting())
        return None if runs else "it needs a CUDA device (or TRITON_INTERPRET=1)"
    if native.IMPORT_ERROR:
        return f"the kernels were not built ({native.IMPORT_ERROR})"
    if backend not in native.BACKENDS:
        return "it was not built: nvcc was missing or failed at install time"
    needed = native.BACKENDS[backend].device_type
    return None if device_type == needed else f"it needs a {needed.upper()} device"


def choose(backend: str, device: torch.device, dtype: torch.dtype, op: str = "") -> str:
    """Resolve "auto", and refuse a named backend that cannot do the job."""
    if backend == "auto":
        for name in PREFERRED.get(device.type, ()):
            if (name, device) not in FAILED and _refusal(name, device, dtype, op) is None:
                return name
        return "reference"
    if backend not in NAMES:
        raise InputError(f"backend must be auto or one of {', '.join(NAMES)}, not {backend!r}")
    if reason := _refusal(backend, device, dtype, op):
        raise InputError(f"backend {backend} cannot run on {device}: {reason}")
    return backend


def beside(backend: str) -> str:
    """The backend for the network and the energy, when the manifold's ops run on this one."""
    return "auto" if backend == "cuda" else backend


def _refusal(backend: str, device: torch.device, dtype: torch.dtype, op: str) -> str | None:
    if backend != "reference" and dtype == torch.float64:
        return "only the reference takes float64"
    if backend == "cuda" and op in NOT_IN_CUDA:
        return f"it has no {op}; use triton"
    return obstacle(backend, device.type)


def kernels(backend: str) -> Any:
    """An object with one function per op, the same names on every backend."""
    if backend == "reference":
        return reference
    if backend == "triton":
        return importlib.import_module("sddm_fast.ops.triton")
    return native.BACKENDS[backend]
