"""All that a run needs to go on exactly where it stopped, in one file."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from sddm_fast.errors import InputError
from sddm_fast.io.atomic import check_version
from sddm_fast.io.images import reading
from sddm_fast.models.formats import run
from sddm_fast.models.unet import UNet
from sddm_fast.models.weights import read_weights

VERSION = 1
FILE = "state.safetensors"


class State:
    def __init__(
        self, unet: UNet, optimizer: torch.optim.Optimizer, scaler: Any, identity: dict[str, Any]
    ) -> None:
        """`identity` is whatever must be the same for a command to count as a repeat."""
        self.unet, self.optimizer, self.scaler = unet, optimizer, scaler
        self.identity = json.loads(json.dumps(identity))
        self.average = copy.deepcopy(unet).eval().requires_grad_(False)
        self.step = 0
        self.history: list[dict[str, float]] = []

    @torch.no_grad()
    def update_average(self, most_decay: float) -> None:
        # With the warm-up, the average never holds much of the random start.
        decay = min(most_decay, self.step / (self.step + 9))
        torch._foreach_lerp_(
            list(self.average.parameters()), list(self.unet.parameters()), 1 - decay
        )

    def is_finite(self) -> bool:
        return all(bool(parameter.isfinite().all()) for parameter in self.unet.parameters())

    def save(self, folder: Path) -> None:
        tensors = {f"unet/{k}": v for k, v in self.unet.state_dict().items()}
        tensors |= {f"average/{k}": v for k, v in self.average.state_dict().items()}
        for name, parameter in self.unet.named_parameters():
            tensors |= {f"adam/{name}/{k}": v for k, v in self.optimizer.state[parameter].items()}
        progress = {
            "version": VERSION,
            "step": self.step,
            "history": self.history,
            "identity": self.identity,
            "scaler": self.scaler and self.scaler.state_dict(),
        }
        run.write_weights(folder / FILE, tensors, {"sddm_fast_state": json.dumps(progress)})

    def restore(self, folder: Path) -> None:
        path = folder / FILE
        with reading(path), safe_open(path, "pt") as file:
            progress = json.loads(file.metadata()["sddm_fast_state"])
        check_version(path, progress["version"], VERSION)
        for name, value in progress["identity"].items():
            if self.identity.get(name) != value:
                raise InputError(
                    f"{folder} was started with another {name}: repeat that command to resume it, "
                    f"or pass --init {folder} with another --out"
                )
        tensors = read_weights(path)

        def under(prefix: str) -> dict[str, torch.Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        self.unet.load_state_dict(under("unet/"))
        self.average.load_state_dict(under("average/"))
        adam = {}
        for index, (name, parameter) in enumerate(self.unet.named_parameters()):
            # The fused optimiser needs its moments laid out like the parameter.
            adam[index] = {
                k: torch.empty_like(parameter).copy_(v) if v.ndim else v
                for k, v in under(f"adam/{name}/").items()
            }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": adam})
        if self.scaler and progress["scaler"]:
            self.scaler.load_state_dict(progress["scaler"])
        self.step, self.history = progress["step"], progress["history"]
