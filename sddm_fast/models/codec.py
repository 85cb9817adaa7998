"""Between the user's units and the model's range."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sddm_fast.models.config import Domain


@dataclass(frozen=True)
class Codec:
    """The domain's own normalisation, pixel by pixel. latent.py adds a VAE to it."""

    domain: Domain
    zoom: int = 1  # the user's pixels along one side of the model's

    def encode(self, images: Tensor) -> Tensor:
        return self.domain.source.encode(images)

    def decode(self, x: Tensor, names: Sequence[str] = ()) -> Tensor:
        """`names` are for messages."""
        return self.domain.target.decode(x)

    def check(self, name: str, image: np.ndarray) -> None:
        """Refuses a source, in its own units, that is far from what the model was trained on."""
        self.domain.source.check(name, image)

    def check_encoded(self, name: str, x: Tensor) -> None:
        self.check(name, self.domain.source.decode(x.detach().cpu().float()).numpy())
