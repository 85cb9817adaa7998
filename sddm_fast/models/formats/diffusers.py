"""diffusers' UNet2DModel and its scheduler, in and out. The library itself is not needed."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sddm_fast.errors import InputError
from sddm_fast.io.atomic import read_json, write_json
from sddm_fast.models.config import Diffusion, Schedule, UNetConfig
from sddm_fast.models.formats.run import write_weights
from sddm_fast.models.unet import UNet
from sddm_fast.models.weights import (
    Weights,
    build_unet,
    read_weights,
    split_name,
    their_keys,
    weights_among,
)

WEIGHTS = "diffusion_pytorch_model"
_OUTSIDE = {
    "time.0": "time_embedding.linear_1",
    "time.2": "time_embedding.linear_2",
    "stem.conv": "conv_in",
    "head.norm": "conv_norm_out",
    "head.conv": "conv_out",
}
_INSIDE = {
    "first.norm": "norm1",
    "first.conv": "conv1",
    "time": "time_emb_proj",
    "second.norm": "norm2",
    "second.conv": "conv2",
    "shortcut.conv": "conv_shortcut",
    "qkv.norm": "group_norm",
    "out.conv": "to_out.0",
    "conv": "conv",
}
_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_SCHEDULES = {"linear": "linear", "scaled_linear": "scaled_linear", "squaredcos_cap_v2": "cosine"}
_PREDICTIONS = {"epsilon": "epsilon", "v_prediction": "v", "sample": "sample"}
_SCHEDULERS = ("DDPM", "DDIM", "PNDM", "DPMSolverMultistep", "UniPCMultistep", "EulerDiscrete")


def _rename(name: str) -> str | tuple[str, ...]:
    if name in _OUTSIDE:
        return _OUTSIDE[name]
    side, level, kind, index, inside = split_name(name)
    part = {"blocks": "resnets", "attentions": "attentions", "resample": f"{side}samplers"}[kind]
    prefix = f"{'mid_block' if side == 'middle' else f'{side}_blocks.{level}'}.{part}.{index}"
    if inside == "qkv.conv":
        return tuple(f"{prefix}.to_{letter}" for letter in "qkv")
    return f"{prefix}.{_INSIDE[inside]}"


def _one_of(origin: object, config: Mapping[str, Any], key: str, *allowed: Any) -> Any:
    """A setting whose default is the first allowed value."""
    value = config.get(key, allowed[0])
    if value not in allowed:
        raise InputError(f"{origin}: {key} = {value!r} is not supported")
    return value


def _unet_config(origin: object, c: Mapping[str, Any]) -> UNetConfig:
    for key, value in {
        "_class_name": "UNet2DModel",
        "center_input_sample": False,
        "time_embedding_type": "positional",
        "mid_block_type": "UNetMidBlock2D",
        "mid_block_scale_factor": 1,
        "class_embed_type": None,
        "num_class_embeds": None,
    }.items():
        _one_of(origin, c, key, value)
    _one_of(origin, c, "act_fn", "silu", "swish")
    groups = c.get("norm_num_groups", 32)
    scale_shift = (
        _one_of(origin, c, "resnet_time_scale_shift", "default", "scale_shift") != "default"
    )
    middle = c.get("add_attention", True)
    # With scale and shift, diffusers gives the middle attention a norm only if this names one.
    if not groups or (
        middle and (c.get("attn_norm_num_groups") or (not scale_shift and groups)) != groups
    ):
        raise InputError(f"{origin}: attn_norm_num_groups must equal norm_num_groups")

    sides, residual = [], set()
    for side, default in (("Down", [0, 1, 1, 1]), ("Up", [1, 1, 1, 0])):
        plain, resnet, attending = (
            f"{side}Block2D",
            f"Resnet{side}sampleBlock2D",
            f"Attn{side}Block2D",
        )
        key = f"{side.lower()}_block_types"
        kinds = c.get(key, [attending if flag else plain for flag in default])
        for kind in kinds:
            _one_of(origin, {key: kind}, key, plain, resnet, attending)
        style = _one_of(origin, c, f"{side.lower()}sample_type", "conv", "resnet")
        residual |= {
            kind == resnet or (kind == attending and style == "resnet") for kind in kinds[:-1]
        }
        sides.append([kind == attending for kind in kinds])
    if sides[0] != sides[1][::-1] or len(residual) > 1:
        raise InputError(
            f"{origin}: the up and down block types must mirror each other and resample alike"
        )
    return UNetConfig(
        in_channels=c.get("in_channels", 3),
        out_channels=c.get("out_channels", 3),
        widths=tuple(c.get("block_out_channels", (224, 448, 672, 896))),
        blocks=c.get("layers_per_block", 2),
        attention=tuple(level for level, flag in enumerate(sides[0]) if flag),
        middle_attention=middle,
        head_channels=c.get("attention_head_dim", 8) or 0,
        groups=groups,
        epsilon=c.get("norm_eps", 1e-5),
        scale_shift=scale_shift,
        residual_resampling=True in residual,
        pad_after=_one_of(origin, c, "downsample_padding", 1, 0) == 0,
        time_width=c.get("time_embedding_dim") or 0,
        sine_first=not c.get("flip_sin_to_cos", True),
        frequency_shift=c.get("freq_shift", 0),
        dropout=c.get("dropout", 0.0),
    )


def _diffusion(origin: object, unet: Mapping[str, Any], c: Mapping[str, Any]) -> Diffusion:
    _one_of(origin, c, "_class_name", *(f"{name}Scheduler" for name in _SCHEDULERS))
    _one_of(origin, c, "thresholding", False)
    _one_of(origin, c, "rescale_betas_zero_snr", False)
    _one_of(origin, c, "predict_epsilon", True)
    channels, outputs = unet.get("in_channels", 3), unet.get("out_channels", 3)
    if outputs not in (channels, 2 * channels):
        raise InputError(f"{origin}: {channels} channels in and {outputs} out is not supported")
    betas = tuple(map(float, [] if c.get("trained_betas") is None else c["trained_betas"]))
    kind = "listed" if betas else _SCHEDULES[_one_of(origin, c, "beta_schedule", *_SCHEDULES)]
    timesteps = len(betas) or c.get("num_train_timesteps", 1000)
    size, limit = unet.get("sample_size") or 256, float(c.get("clip_sample_range", 1.0))
    return Diffusion(
        channels=channels,
        size=size if isinstance(size, int) else min(size),
        schedule=Schedule(
            kind, timesteps, c.get("beta_start", 1e-4), c.get("beta_end", 0.02), betas
        ),
        prediction=_PREDICTIONS[_one_of(origin, c, "prediction_type", *_PREDICTIONS)],
        learned_variance=outputs > channels and c.get("variance_type") != "learned",
        clip=(-limit, limit) if c.get("clip_sample", True) else None,
    )


def convert(
    origin: Path, unet: Mapping[str, Any], scheduler: Mapping[str, Any], weights: Weights
) -> tuple[UNet, Diffusion]:
    config, diffusion = _unet_config(origin, unet), _diffusion(origin, unet, scheduler)
    old = re.compile(rf"(?<=\.)({'|'.join(_OLD_ATTENTION)})(?=\.)")
    weights = {
        old.sub(lambda m: _OLD_ATTENTION[m[0]], key): value for key, value in weights.items()
    }
    return build_unet(origin, config, weights, _rename), diffusion


def files_of(folder: Path) -> tuple[Path, Path, list[Path]]:
    """The network's config, the scheduler's, and the weights."""

    def first(*names: str) -> Path:
        for name in names:
            if (folder / name).is_file():
                return folder / name
        raise InputError(f"{folder} is not a model: it has no {' or '.join(names)}")

    if (folder / "vqvae").exists() or (folder / "vae").exists():
        raise InputError(f"{folder} is a latent model, which is not supported")
    config = first("unet/config.json", "config.json")
    if (kind := read_json(config).get("_class_name", "UNet2DModel")) != "UNet2DModel":
        raise InputError(f"{config.parent}: _class_name = {kind!r} is not supported")
    scheduler = first("scheduler/scheduler_config.json", "scheduler_config.json")
    if not (weights := weights_among(path.name for path in config.parent.iterdir())):
        raise InputError(f"{config.parent} lacks {WEIGHTS}.safetensors, or one of its shards")
    return config, scheduler, [config.parent / name for name in weights]


def load(folder: Path) -> tuple[UNet, Diffusion]:
    config, scheduler, shards = files_of(folder)
    weights = {key: value for shard in shards for key, value in read_weights(shard).items()}
    return convert(config.parent, read_json(config), read_json(scheduler), weights)


def save(folder: Path, unet: UNet, d: Diffusion) -> None:
    """Writes a DDPMPipeline."""
    c = unet.config
    for lacking, needed in {
        "a network without GroupNorm": not c.groups,
        "a paired model": d.condition_channels,
        "a feature extractor": not c.decoder,
        "a model of physical units": not d.pictures,
        "a fixed number of heads": c.heads > 1,
        "a stem of another width": {c.stem_width, c.time_features} - {0, c.widths[0]},
    }.items():
        if needed:
            raise InputError(f"diffusers' DDPMPipeline cannot hold {lacking}")

    def kinds(side: str) -> list[str]:
        plain = f"Resnet{side}sampleBlock2D" if c.residual_resampling else f"{side}Block2D"
        return [f"Attn{side}Block2D" if i in c.attention else plain for i in range(len(c.widths))]

    weights: Weights = {}
    for key, value in unet.state_dict().items():
        value = value.flatten(1) if value.ndim == 4 and ".attentions." in key else value
        keys = their_keys(key, _rename)
        weights |= {k: v.clone() for k, v in zip(keys, value.chunk(len(keys)), strict=True)}
    write_weights(folder / "unet" / f"{WEIGHTS}.safetensors", weights, {"format": "pt"})
    style = "resnet" if c.residual_resampling else "conv"
    network = {
        "_class_name": "UNet2DModel",
        "sample_size": d.size,
        "in_channels": c.in_channels,
        "out_channels": c.out_channels,
        "block_out_channels": c.widths,
        "layers_per_block": c.blocks,
        "down_block_types": kinds("Down"),
        "up_block_types": kinds("Up")[::-1],
        "downsample_type": style,
        "upsample_type": style,
        "downsample_padding": int(not c.pad_after),
        "add_attention": c.middle_attention,
        "attention_head_dim": c.head_channels or None,
        "norm_num_groups": c.groups,
        "attn_norm_num_groups": c.groups,
        "norm_eps": c.epsilon,
        "resnet_time_scale_shift": "scale_shift" if c.scale_shift else "default",
        "time_embedding_dim": c.time_width or None,
        "flip_sin_to_cos": not c.sine_first,
        "freq_shift": c.frequency_shift,
        "dropout": c.dropout,
    }
    scheduler = {
        "_class_name": "DDPMScheduler",
        "num_train_timesteps": d.schedule.timesteps,
        "beta_schedule": {v: k for k, v in _SCHEDULES.items()}.get(d.schedule.kind, "linear"),
        "beta_start": d.schedule.beta_start,
        "beta_end": d.schedule.beta_end,
        "trained_betas": d.schedule.betas or None,
        "prediction_type": {v: k for k, v in _PREDICTIONS.items()}[d.prediction],
        "variance_type": "learned_range" if d.learned_variance else "fixed_small",
        "clip_sample": d.clip is not None,
        "clip_sample_range": d.clip[1] if d.clip else 1.0,
    }
    write_json(folder / "unet" / "config.json", network)
    write_json(folder / "scheduler" / "scheduler_config.json", scheduler)
    parts = {"unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDPMScheduler"]}
    write_json(folder / "model_index.json", {"_class_name": "DDPMPipeline", **parts})
