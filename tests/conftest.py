import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def photo_model(tmp_path_factory):
    """The folder of a small random picture model."""
    from support import save_random_model

    return save_random_model(tmp_path_factory.mktemp("models") / "photo")


@pytest.fixture(scope="session")
def survey_model(tmp_path_factory):
    """A small random unpaired model of one band, whose sky noise is about 1."""
    from support import save_random_model

    from sddm_fast.io.normalise import Stretch

    stretch = Stretch((0.0,), (2.0,), (0.4, 0.6), 1000.0)
    folder = tmp_path_factory.mktemp("models") / "survey"
    return save_random_model(folder, channels=1, source=stretch, target=stretch, clip=None)
