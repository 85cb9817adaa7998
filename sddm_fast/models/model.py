"""A network together with what its output means."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sddm_fast.errors import InputError
from sddm_fast.models.config import Diffusion
from sddm_fast.models.layer import Layer
from sddm_fast.models.unet import UNet
from sddm_fast.ops import backends
from sddm_fast.ops.recycling import recycling

Network = Callable[[Tensor, Tensor], Tensor]


class Model(nn.Module):
    """`network` is our U-Net, or any callable (x, t) → output."""

    def __init__(
        self, network: Network, config: Diffusion | None = None, backend: str = "auto"
    ) -> None:
        super().__init__()
        self.network, self.config = network, config or Diffusion()
        self.graphs: dict[tuple, Any] = {}  # CUDA graphs of the network, by input shape
        self.use_backend(backend)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"graphs": {}}

    def use_backend(self, backend: str) -> None:
        self.backend = backend
        self.graphs.clear()
        if isinstance(self.network, UNet):
            self.network.use_backend(backends.beside(backend))

    @property
    def device(self) -> torch.device | None:
        return next((parameter.device for parameter in self.parameters()), None)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        """The raw output. A paired model takes the condition as x's last channels."""
        if isinstance(self.network, UNet):
            channels, t = self.network.config.in_channels, torch.as_tensor(t, device=x.device)
            if x.ndim != 4 or x.shape[1] != channels or x.device != self.device:
                raise InputError(
                    f"x must be (B, {channels}, H, W) on {self.device}, "
                    f"not {tuple(x.shape)} on {x.device}"
                )
            if t.shape not in ((), (1,), (len(x),)):
                raise InputError(f"t must hold one timestep per image, not {tuple(t.shape)}")
            t = t.expand(len(x))
        # With nothing to differentiate, the fused inference path is free to run.
        wanted = x.requires_grad or any(p.requires_grad for p in self.parameters())
        with torch.set_grad_enabled(torch.is_grad_enabled() and wanted):
            return self.network(x, t)

    def encode(self, images: Tensor, scale: int | None = None) -> Tensor:
        """Sources in their own units → the model's range, at their own size.

        Fluxes per pixel are shared among the scale² pixels that each will become. A paired model
        has learned that from its pairs.
        """
        c = self.config
        shared = 1 if c.pictures or c.condition_channels else (scale or c.scale) ** 2
        return c.source.encode(images / shared)

    def decode(self, images: Tensor) -> Tensor:
        """Results in the model's range → the target's units."""
        return self.config.target.decode(images)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """For a run of calls with fixed weights: they are checked once, and memory is reused."""
        caches = [m.packed for m in self.modules() if isinstance(m, Layer) and not m.packed.frozen]
        for cache in caches:
            cache.frozen = True
        try:
            with recycling():
                yield
        finally:
            for cache in caches:
                cache.frozen = cache.verified = False

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.config, getattr(self.network, "config", ""))).encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]
