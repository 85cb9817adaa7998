"""Copies from the host. It imports nothing of ours, so every layer may use it."""

import torch
from torch import Tensor


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Does not wait for a CUDA device, which stages the bytes before the call returns.

    MPS would read them later, when a temporary may be gone (pytorch #139550), and has no float64.
    """
    if device.type == "mps" and x.dtype == torch.float64:
        x = x.float()
    return x.to(device, non_blocking=device.type == "cuda")
