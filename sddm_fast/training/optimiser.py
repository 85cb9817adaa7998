"""AdamW through torch's function. Its class imports the compiler, which takes about a second."""

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

_SETTINGS = {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0.01, "eps": 1e-8}
_LARGEST_NORM = 1.0


class AdamW:
    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self.parameters = parameters
        self.param_groups = [{"params": list(self.parameters.values())}]  # for torch's GradScaler
        self.moments: dict[str, Tensor] = {}
        for name, p in self.parameters.items():
            self.moments[f"{name}/step"] = p.new_zeros(())
            self.moments[f"{name}/exp_avg"] = torch.zeros_like(p)
            self.moments[f"{name}/exp_avg_sq"] = torch.zeros_like(p)

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        weights = list(self.parameters.values())
        nn.utils.clip_grad_norm_(weights, _LARGEST_NORM, foreach=weights[0].is_cpu or None)
        means, squares, steps = (
            [self.moments[f"{name}/{part}"] for name in self.parameters]
            for part in ("exp_avg", "exp_avg_sq", "step")
        )
        gradients = [weight.grad for weight in weights]
        adamw(
            *(weights, gradients, means, squares, [], steps),  # type: ignore[arg-type]
            **_SETTINGS,  # type: ignore[arg-type]
            lr=learning_rate,
            fused=True,
            amsgrad=False,
            maximize=False,
        )

    def zero_grad(self) -> None:
        for weight in self.parameters.values():
            weight.grad = None
