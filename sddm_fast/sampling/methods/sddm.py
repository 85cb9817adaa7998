"""SDDM: which of its forms suits the model and the settings."""

from sddm_fast.models.denoiser import Denoiser
from sddm_fast.sampling.methods import instrument
from sddm_fast.sampling.methods.base import Method
from sddm_fast.sampling.methods.few_steps import FewStepSDDM
from sddm_fast.sampling.methods.paper import PaperSDDM
from sddm_fast.sampling.methods.plain import Plain
from sddm_fast.sampling.settings import Settings


def form_for(settings: Settings, model: Denoiser, sides: tuple[int, int]) -> Method:
    if instrument.suits(settings, model):
        return instrument.OnInstrument(settings, model, sides)
    if model.config.condition_channels and settings.manifold in (None, "none"):
        return Plain(settings, model, sides)
    if model.config.condition_channels or settings.preset == "paper":
        return PaperSDDM(settings, model, sides)
    return FewStepSDDM(settings, model, sides)
