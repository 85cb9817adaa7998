"""The checkpoints of the DDIM and SDEdit programs, EGSDE's CelebA-HQ model among them."""

import re
from pathlib import Path

from sddm_fast.models.config import UNetConfig
from sddm_fast.models.hints import Hints
from sddm_fast.models.unet import UNet
from sddm_fast.models.weights import Weights, build_unet, split_name

MARK = "temb.dense.0.weight"
_OUTSIDE = {
    "time.0": "temb.dense.0",
    "time.2": "temb.dense.1",
    "stem.conv": "conv_in",
    "head.norm": "norm_out",
    "head.conv": "conv_out",
}
_INSIDE = {
    "first.norm": "norm1",
    "first.conv": "conv1",
    "time": "temb_proj",
    "second.norm": "norm2",
    "second.conv": "conv2",
    "shortcut.conv": "nin_shortcut",
    "qkv.norm": "norm",
    "out.conv": "proj_out",
    "conv": "conv",
}


def _rename(levels: int, name: str) -> str | tuple[str, ...]:
    if name in _OUTSIDE:
        return _OUTSIDE[name]
    side, level, kind, index, inside = split_name(name)
    part = {"blocks": "block", "attentions": "attn"}.get(kind)
    if side == "middle":
        prefix = f"mid.{part}_{index + 1}"
    else:
        prefix = f"{side}.{level if side == 'down' else levels - 1 - level}."
        prefix += f"{part}.{index}" if part else f"{side}sample"
    if inside == "qkv.conv":
        return tuple(f"{prefix}.{letter}" for letter in "qkv")
    return f"{prefix}.{_INSIDE[inside]}"


def load(path: Path, weights: Weights, hints: Hints) -> UNet:
    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern + r"\.conv1\.weight", key)) for key in weights)

    levels = count(r"down\.\d+\.block\.0")
    config = UNetConfig(
        in_channels=weights["conv_in.weight"].shape[1],
        out_channels=len(weights["conv_out.weight"]),
        widths=tuple(len(weights[f"down.{i}.block.0.conv1.weight"]) for i in range(levels)),
        blocks=count(r"down\.0\.block\.\d+"),
        attention=tuple(i for i in range(levels) if f"down.{i}.attn.0.q.weight" in weights),
        head_channels=hints.head_channels or 0,
        heads=hints.heads or 1,
        epsilon=1e-6,
        pad_after=True,
        stem_width=len(weights["conv_in.weight"]),
        time_features=weights[MARK].shape[1],
        time_width=len(weights[MARK]),
        sine_first=True,
        frequency_shift=1,
    )
    return build_unet(path, config, weights, lambda name: _rename(levels, name))
