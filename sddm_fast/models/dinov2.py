"""DINOv2's class token (Oquab et al. 2023): what --toward pulls on, and what KD is taken on."""

from collections.abc import Callable

import torch
from torch import Tensor

from sddm_fast.errors import InputError, first_line, require
from sddm_fast.models.layer_cpu import fuse_linear_layers
from sddm_fast.ops import backends
from sddm_fast.transfer import to_device

DINOV2 = "facebook/dinov2-small"
PATCH = 14
_IMAGENET = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]  # the mean and the spread


def load_dinov2(
    weights: str | None, device: torch.device, backend: str = "auto"
) -> Callable[[Tensor], Tensor]:
    """Takes (B, 1 or 3, H, W) from 0 to 1, with sides that are multiples of PATCH."""
    transformers = require("transformers", "metrics")
    transformers.logging.disable_progress_bar()
    try:
        network = transformers.Dinov2Model.from_pretrained(weights or DINOV2, use_safetensors=True)
    except OSError as error:
        raise InputError(f"{weights or DINOV2} could not be had: {first_line(error)}") from error
    network = network.to(device).eval().requires_grad_(False)
    if backends.choose(backends.beside(backend), device, network.dtype) == "cpu":
        fuse_linear_layers(network)
    mean, std = to_device(torch.tensor(_IMAGENET), device)[..., None, None]
    return lambda x: network(pixel_values=(x - mean) / std).pooler_output
