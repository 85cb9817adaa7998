"""A model's fingerprint as version 1 of the run record stored it: a hash of that day's repr."""

import hashlib
from typing import Any

import torch

_FIELDS = {
    "Diffusion": "channels size schedule prediction learned_variance clip target source bands "
    "scale condition_channels residual",
    "UNetConfig": "in_channels out_channels widths blocks attention middle_attention head_channels "
    "heads groups epsilon scale_shift residual_resampling pad_after stem_width time_features "
    "time_width sine_first frequency_shift dropout decoder",
    "Schedule": "kind timesteps beta_start beta_end betas",
    "Stretch": "offset softening noise peak",
    "Pixels": "",
}


def _described(value: Any) -> str:
    if (kind := type(value).__name__) not in _FIELDS:
        return repr(value)
    fields = (f"{name}={_described(getattr(value, name))}" for name in _FIELDS[kind].split())
    return f"{kind}({', '.join(fields)})"


def first_fingerprint(model: Any) -> str | None:
    """None for the kinds of model that came later."""
    if not hasattr(getattr(model, "network", None), "config"):
        return None
    configs = f"({_described(model.config)}, {_described(model.network.config)})"
    digest = hashlib.sha256(configs.encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
