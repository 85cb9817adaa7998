"""A network of your own in place of ours. This one does flow matching, and learns stripes."""

import torch
from torch import nn

import sddm_fast

torch.manual_seed(0)
network = nn.Sequential(nn.Conv2d(2, 32, 7, padding=3), nn.SiLU(), nn.Conv2d(32, 1, 7, padding=3))


def velocity(x: torch.Tensor, t: torch.Tensor | float) -> torch.Tensor:
    """Along the path x = (1 - t) · clean + t · noise."""
    return network(torch.cat([x, t * torch.ones_like(x)], dim=1))


class Flow(sddm_fast.Denoiser):
    config = sddm_fast.Domain(channels=1, size=16)

    def denoise(self, x: torch.Tensor, level: sddm_fast.Level, condition: torch.Tensor):
        total = level.signal + level.noise  # dividing by it puts x on the path
        x, t = x / total, level.noise / total
        return x - t * velocity(x, t)


optimiser = torch.optim.Adam(network.parameters(), 2e-3)
for _ in range(150):
    clean = (torch.rand(8, 1, 1, 16) * 2 - 1).expand(8, 1, 16, 16)
    noise, t = torch.randn_like(clean), torch.rand(8, 1, 1, 1)
    optimiser.zero_grad()
    nn.functional.mse_loss(velocity(clean.lerp(noise, t), t), noise - clean).backward()
    optimiser.step()

source = torch.rand(4, 1, 16, 16) - 0.5
result = sddm_fast.translate(Flow(), source, strength=0.9)
for name, x in [("source", source), ("result", result)]:
    print(f"{name}: roughness down the columns {x.diff(dim=2).std():.2f}")
