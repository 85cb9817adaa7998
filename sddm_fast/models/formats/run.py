"""Our own format: config.json and model.safetensors."""

import dataclasses
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from sddm_fast.errors import InputError
from sddm_fast.io.atomic import check_version, read_json, replacing, write_json
from sddm_fast.io.normalise import Pixels, Stretch
from sddm_fast.models.config import Diffusion, Schedule, UNetConfig
from sddm_fast.models.unet import UNet
from sddm_fast.models.weights import Weights, build_unet, read_weights

VERSION = 1
VERSION_KEY = "sddm_fast_model"
_JSON_TYPES: dict[Any, Any] = {int: int, float: (int, float), bool: bool, str: str}


def _rebuilt(kind: Any, stored: dict[str, Any]) -> Any:
    """A missing field is an error: its default could silently describe another model."""
    for field in dataclasses.fields(kind):
        value = stored[field.name]
        if not isinstance(value, _JSON_TYPES.get(field.type, object)):
            raise TypeError(f"{field.name} cannot be {value!r}")
    return kind(**{k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()})


def read_config(folder: Path) -> tuple[UNetConfig, Diffusion]:
    path = folder / "config.json"
    stored = read_json(path)
    check_version(path, stored.get(VERSION_KEY), VERSION)
    try:
        fields = stored["diffusion"]
        fields["schedule"] = _rebuilt(Schedule, fields["schedule"])
        for side in ("source", "target"):
            fields[side] = _rebuilt(Stretch, fields[side]) if fields[side] else Pixels()
        return _rebuilt(UNetConfig, stored["unet"]), _rebuilt(Diffusion, fields)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from error


def load(folder: Path) -> tuple[UNet, Diffusion]:
    unet, diffusion = read_config(folder)
    path = folder / "model.safetensors"
    if not path.exists():
        raise InputError(f"{folder} has no weights yet: repeat its train command to finish it")
    return build_unet(path, unet, read_weights(path)), diffusion


def write_config(folder: Path, unet: UNetConfig, diffusion: Diffusion) -> None:
    fields = {"unet": dataclasses.asdict(unet), "diffusion": dataclasses.asdict(diffusion)}
    write_json(folder / "config.json", {VERSION_KEY: VERSION, **fields})


def write_weights(path: Path, weights: Weights, metadata: dict[str, str] | None = None) -> None:
    tensors = {key: value.detach().cpu().contiguous() for key, value in weights.items()}
    with replacing(path) as temporary:
        # Through bytes, so that a full disk is an OSError like any other.
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


def save(
    folder: Path, unet: UNet, diffusion: Diffusion, dtype: torch.dtype = torch.float32
) -> None:
    write_weights(
        folder / "model.safetensors", {k: v.to(dtype) for k, v in unet.state_dict().items()}
    )
    write_config(folder, unet.config, diffusion)
