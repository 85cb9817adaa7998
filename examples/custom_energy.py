"""An energy of your own: any differentiable function of the image, which SDDM then keeps low."""

import torch
import torch.nn.functional as F

import sddm_fast


def keep_outline(x: torch.Tensor, source: torch.Tensor, level: tuple[int, float]) -> torch.Tensor:
    """The distance to the source at half size. At this noise level, √ᾱ of the signal is left."""
    _, abar = level
    return F.avg_pool2d(x - abar**0.5 * source, 2).square().sum()


model = sddm_fast.load_model("google/ddpm-cifar10-32")
rows, columns = torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij")
disc = (rows - 15.5).hypot(columns - 15.5) < 10
source = torch.where(disc, 0.6, -0.5) * torch.tensor([1.0, 0.4, -0.6]).view(1, 3, 1, 1)

for name, energies in [("no energy", []), ("keep_outline", [keep_outline])]:
    result = sddm_fast.translate(model, source, energies=energies)
    print(f"{name}: distance {keep_outline(result, source, (0, 1.0)):.1f}")
