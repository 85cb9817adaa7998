"""What training minimises."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sddm_fast import ops
from sddm_fast.models.config import Diffusion
from sddm_fast.models.unet import UNet

_MOMENT_BLOCK = 8  # pixels a side


class Loss(nn.Module):
    abar: Tensor

    def __init__(self, unet: UNet, model: Diffusion, moment_weight: float, backend: str) -> None:
        super().__init__()
        self.unet, self.model, self.moment_weight, self.backend = (
            unet,
            model,
            moment_weight,
            backend,
        )
        self.register_buffer(
            "abar", torch.from_numpy(model.schedule.abar()).float(), persistent=False
        )

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        target, condition = batch["target"], batch.get("condition")
        base = condition if self.model.residual and condition is not None else 0
        clean = target - base
        # One timestep from each equal stretch of the schedule: less variance than free draws.
        count, total = len(clean), len(self.abar)
        shares = (
            torch.arange(count, device=clean.device) + torch.rand((), device=clean.device)
        ) / count
        t = (shares * total).long().clamp(max=total - 1)
        abar = self.abar[t][:, None, None, None]
        signal, spread, noise = abar.sqrt(), (1 - abar).sqrt(), torch.randn_like(clean)
        x = signal * clean + spread * noise
        output = self.unet(x if condition is None else torch.cat([x, condition], dim=1), t)
        if "label" in batch:
            assert self.unet.head is not None
            return F.cross_entropy(self.unet.head(output).float().mean((2, 3)), batch["label"])

        # The wanted output, and how far an error in it moves the estimate of the clean image.
        wanted, leverage = {
            "epsilon": (noise, -spread / signal),
            "v": (signal * noise - spread * clean, -spread),
            "sample": (clean, 1.0),
        }[self.model.prediction]
        error = (output.float() - wanted) * batch["known"]
        loss = error.square().mean()
        if self.moment_weight:
            loss = loss + self.moment_weight * self._moment_loss(
                target + leverage * error, target, abar
            )
        return loss

    def _moment_loss(self, estimate: Tensor, target: Tensor, abar: Tensor) -> Tensor:
        """Weighted by ᾱ, since at high noise the estimate cannot know the moments."""
        grid = max(target.shape[-1] // _MOMENT_BLOCK, 1)
        (mean, std), (true_mean, true_std) = (
            ops.block_moments(x, grid, self.backend) for x in (estimate, target)
        )
        return (abar * ((mean - true_mean).square() + (std - true_std).square())).mean()
