"""A Stable Diffusion folder. Each part's class is fixed here, so that no file can name code."""

from pathlib import Path
from typing import Any

import torch

from sddm_fast.errors import InputError, first_line, require
from sddm_fast.io.atomic import read_json
from sddm_fast.models.weights import weights_among

_PIPELINES = ("StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline")


def is_latent(folder: Path) -> bool:
    return (folder / "vae").is_dir() or (folder / "vqvae").is_dir()


def _network(kind: Any, folder: Path) -> Any:
    weights = weights_among([path.name for path in folder.iterdir()])
    variant = "fp16" if weights and all(".fp16" in name for name in weights) else None
    options = {"variant": variant, "local_files_only": True, "output_loading_info": True}
    network, report = kind.from_pretrained(folder, **options)
    if report["missing_keys"]:  # the libraries would fill them with random values
        raise InputError(f"{folder} lacks {min(report['missing_keys'])}")
    return torch.nn.Module.float(network).requires_grad_(False)


def load(folder: Path) -> Any:
    index = read_json(folder / "model_index.json")
    if index.get("_class_name") not in _PIPELINES:
        raise InputError(
            f"{folder} is a {index.get('_class_name')}: of latent models, only Stable Diffusion "
            "1.x and 2.x load"
        )
    diffusers, transformers = require("diffusers", "latent"), require("transformers", "latent")
    checking = require("diffusers.pipelines.stable_diffusion.safety_checker", "latent")
    networks = {
        "unet": diffusers.UNet2DConditionModel,
        "vae": diffusers.AutoencoderKL,
        "text_encoder": transformers.CLIPTextModel,
    }
    # Every scheduler that these models come with describes its betas in DDIM's words.
    others = {"tokenizer": transformers.CLIPTokenizer, "scheduler": diffusers.DDIMScheduler}
    if any(index.get("safety_checker") or ()):
        networks["safety_checker"] = checking.StableDiffusionSafetyChecker
        others["feature_extractor"] = transformers.CLIPImageProcessor
    if missing := [name for name in networks | others if not (folder / name).is_dir()]:
        raise InputError(f"{folder} is incomplete: it has no {missing[0]} folder")
    try:
        parts = {name: _network(kind, folder / name) for name, kind in networks.items()}
        parts |= {name: kind.from_pretrained(folder / name) for name, kind in others.items()}
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{folder} cannot be loaded: {first_line(error)}") from error
    parts = {"safety_checker": None, "feature_extractor": None} | parts
    return diffusers.StableDiffusionImg2ImgPipeline(**parts, requires_safety_checker=False)
