"""The error that commands print as a line, with no traceback."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """Something that the user can mend. The message names the file or option, and the mend."""


class ImageError(InputError):
    """A fault of one image in a batch. The others can be translated without it."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


def first_line(error: BaseException) -> str:
    """A library's message, short enough to quote in one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def require(module: str, extra: str) -> ModuleType:
    """Import a package that belongs to an extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{module.partition('.')[0]} is needed for this: "
            f'run pip install ".[{extra}]" in the sddm_fast checkout'
        ) from error
