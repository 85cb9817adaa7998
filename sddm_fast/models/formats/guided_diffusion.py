"""guided-diffusion's checkpoints (ILVR's too), and EGSDE's extractors, which are its encoder."""

import re
from pathlib import Path

from sddm_fast.errors import InputError
from sddm_fast.models.config import UNetConfig
from sddm_fast.models.hints import Hints
from sddm_fast.models.unet import Attention, UNet
from sddm_fast.models.weights import Weights, build_unet, split_name

MARK = "input_blocks.0.0.weight"
_OUTSIDE = {
    "time.0": "time_embed.0",
    "time.2": "time_embed.2",
    "stem.conv": "input_blocks.0.0",
    "head.norm": "out.0",
    "head.conv": "out.2",
}
_INSIDE = {
    "first.norm": "in_layers.0",
    "first.conv": "in_layers.2",
    "time": "emb_layers.1",
    "second.norm": "out_layers.0",
    "second.conv": "out_layers.3",
    "shortcut.conv": "skip_connection",
    "qkv.norm": "norm",
    "qkv.conv": "qkv",
    "out.conv": "proj_out",
}


def _infer(weights: Weights, hints: Hints) -> UNetConfig:
    def count(prefix: str) -> int:
        return len({key.split(".")[1] for key in weights if key.startswith(prefix)})

    stages, decoder = count("input_blocks."), count("output_blocks.") > 0
    halving = [i for i in range(stages) if f"input_blocks.{i}.0.op.weight" in weights]
    residual = not halving
    if residual and decoder:
        # A halving block looks like any other, but its mirror image is a stage's second block.
        doubling = (
            re.fullmatch(r"output_blocks\.(\d+)\.[12]\.in_layers\.2\.weight", k) for k in weights
        )
        halving = sorted(stages - 1 - int(match[1]) for match in doubling if match)
    outputs = [
        len(weights.get(f"input_blocks.{i}.0.in_layers.2.weight", ())) for i in range(stages)
    ]
    attends = [f"input_blocks.{i}.1.qkv.weight" in weights for i in range(stages)]
    if halving or decoder:
        period = halving[0] if halving else stages
    else:
        # An encoder has no mirror: take the shortest period that its widths and attention allow.
        period = next(
            p
            for p in range(2, stages + 1)
            if stages % p == 0
            and all(outputs[i] == outputs[i - (i - 1) % p] for i in range(1, stages))
            and all(
                attends[i] == (i % p > 0 and attends[i - (i - 1) % p]) for i in range(1, stages)
            )
        )
    firsts = range(1, stages, period)
    stem, time = weights[MARK], weights["time_embed.0.weight"]
    return UNetConfig(
        in_channels=stem.shape[1],
        out_channels=len(weights["out.2.weight"]) if decoder else 0,
        widths=tuple(outputs[i] for i in firsts),
        blocks=period - 1,
        attention=tuple(level for level, i in enumerate(firsts) if attends[i]),
        head_channels=0 if hints.heads else hints.head_channels or 64,
        heads=hints.heads or 1,
        scale_shift=len(weights["input_blocks.1.0.emb_layers.1.weight"]) == 2 * outputs[1],
        residual_resampling=residual,
        stem_width=len(stem),
        time_features=time.shape[1],
        time_width=len(time),
        decoder=decoder,
    )


def _rename(c: UNetConfig, name: str) -> str:
    if name in _OUTSIDE:
        return _OUTSIDE[name]
    side, level, kind, index, inside = split_name(name)
    index = c.blocks if kind == "resample" else index
    inside = _INSIDE.get(inside, "op" if side == "down" else "conv")
    slot, stage = int(kind == "attentions"), level * (c.blocks + 1) + index
    if side == "middle":
        return f"middle_block.{2 * index + slot}.{inside}"
    if side == "down":
        return f"input_blocks.{stage + 1}.{slot}.{inside}"
    if kind == "resample":
        slot = 1 + (len(c.widths) - 1 - level in c.attention)
    return f"output_blocks.{stage}.{slot}.{inside}"


def load(path: Path, weights: Weights, hints: Hints) -> UNet:
    if hints.attention_order not in (None, "legacy", "new"):
        raise InputError("--attention-order must be legacy or new")
    config = _infer(weights, hints)
    if not config.decoder:  # the classifier's head plays no part in the energy
        weights = {k: v for k, v in weights.items() if not k.startswith(("I2Iout.", "out."))}
    unet = build_unet(path, config, weights, lambda name: _rename(config, name))
    if hints.attention_order != "new":
        # The legacy order runs over the heads first, then over q, k and v.
        for attention in (m for m in unet.modules() if isinstance(m, Attention)):
            for p in attention.qkv.conv.parameters():
                p.data = p.data.unflatten(0, (attention.heads, 3, -1)).transpose(0, 1).flatten(0, 2)
    return unet
