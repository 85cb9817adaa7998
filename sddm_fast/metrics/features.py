"""The networks whose features the distances are taken on."""

from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sddm_fast.errors import InputError, first_line, require
from sddm_fast.io.normalise import fill_holes
from sddm_fast.models.dinov2 import load_dinov2
from sddm_fast.models.runner import without_tf32
from sddm_fast.models.weights import read_weights

# Each network's names for its Fréchet and kernel distances. Only Inception's are FID and KID.
SCORE_NAMES = {"inception": ("fid", "kid"), "dinov2": ("fd_dinov2", "kd_dinov2")}
_BATCH = 32


class Features:
    def __init__(self, name: str, weights: str | None, device: torch.device) -> None:
        self.device = device
        self.side, self.mode = (299, "bilinear") if name == "inception" else (224, "bicubic")
        self.network = (_inception if name == "inception" else _dinov2)(weights, device)

    @torch.no_grad()
    def __call__(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Images are (1 or 3, H, W), from 0 to 1, of any size."""
        resized, found = map(self._resized, images), []
        with without_tf32():
            while batch := list(islice(resized, _BATCH)):
                found.append(self.network(torch.cat(batch)).flatten(1).cpu().numpy())
        return np.concatenate(found)

    def _resized(self, image: np.ndarray) -> Tensor:
        if len(image) not in (1, 3):
            raise InputError(
                f"feature networks take grey or RGB pictures, not {len(image)} channels"
            )
        x = torch.from_numpy(fill_holes(image)[0]).to(self.device).expand(1, 3, -1, -1)
        # pytorch-fid's own resizing has no antialiasing, and FID moves with any change to it.
        return F.interpolate(
            x, (self.side, self.side), mode=self.mode, antialias=self.mode == "bicubic"
        ).clamp(0, 1)


def _inception(weights: str | None, device: torch.device) -> Callable[[Tensor], Tensor]:
    inception = require("pytorch_fid.inception", "metrics")
    if weights:
        state = read_weights(Path(weights))
    else:
        try:
            state = torch.hub.load_state_dict_from_url(inception.FID_WEIGHTS_URL, weights_only=True)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Inception's weights could not be downloaded ({first_line(error)}): "
                "pass --inception-weights"
            ) from error
    # pytorch-fid has no argument for weights: it always calls its downloader.
    with mock.patch.object(inception, "load_state_dict_from_url", return_value=state):
        try:
            network = inception.InceptionV3(resize_input=False).to(device).eval()
        except RuntimeError as error:
            raise InputError(f"{weights} does not hold pytorch-fid's Inception weights") from error
    return lambda x: network(x)[0]


def _dinov2(weights: str | None, device: torch.device) -> Callable[[Tensor], Tensor]:
    try:
        return load_dinov2(weights, device)
    except InputError as error:
        raise InputError(f"{error}. See --dinov2-weights") from error
