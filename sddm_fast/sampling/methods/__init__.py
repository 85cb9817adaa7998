"""A method is one file here, and one line in this table."""

from collections.abc import Callable

from sddm_fast.errors import InputError
from sddm_fast.models.denoiser import Denoiser
from sddm_fast.sampling.methods import egsde, ilvr, plain, sddm, sdedit
from sddm_fast.sampling.methods.base import Method
from sddm_fast.sampling.settings import Settings

METHODS: dict[str, Callable[[Settings, Denoiser, tuple[int, int]], Method]] = {
    "sddm": sddm.form_for,
    "sdedit": sdedit.SDEdit,
    "ilvr": ilvr.ILVR,
    "egsde": egsde.EGSDE,
    "plain": plain.Plain,
}


def make_method(settings: Settings, model: Denoiser, sides: tuple[int, int]) -> Method:
    if settings.method not in METHODS:
        raise InputError(f"method must be one of {', '.join(METHODS)}, not {settings.method!r}")
    return METHODS[settings.method](settings, model, sides)
