"""A command's slow imports."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """torch's objects live for ever, and searching them for garbage slows a command."""
    if "torch" in sys.modules:  # the process is not the command's own
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
