"""An energy of your own: any differentiable function of the image, which SDDM then keeps low."""

import torch

import sddm_fast


def edges(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x.diff(dim=2).flatten(1), x.diff(dim=3).flatten(1)], dim=1)


def follow_edges(x: torch.Tensor, source: torch.Tensor, level: tuple[int, float]) -> torch.Tensor:
    """One value per image. At this level, a share √ᾱ of the signal is left."""
    _, abar = level
    return (edges(x) - abar**0.5 * edges(source)).square().sum(1)


model = sddm_fast.load_model("google/ddpm-cifar10-32")
rows, columns = torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij")
disc = (rows - 15.5).hypot(columns - 15.5) < 10
source = torch.where(disc, 0.6, -0.5) * torch.tensor([1.0, 0.4, -0.6]).view(1, 3, 1, 1)

for name, energies in [("no energy", []), ("follow_edges", [follow_edges])]:
    result = sddm_fast.translate(model, source, energies=energies, lambda1=10.0)
    print(f"{name}: edge error {follow_edges(result, source, (0, 1.0)).item():.1f}")
