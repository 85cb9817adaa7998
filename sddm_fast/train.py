"""python -m sddm_fast.train"""

from sddm_fast.command import application
from sddm_fast.start import importing
from sddm_fast.training.options import TrainOptions


def train(options: TrainOptions) -> None:
    """Train a model of one domain for SDDM, or a paired model."""
    with importing():
        from sddm_fast.training.trainer import Trainer

    Trainer(options).run()


if __name__ == "__main__":
    application(train)()
