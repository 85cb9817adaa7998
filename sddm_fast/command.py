"""What the commands share. Nothing here may import torch: --help has to be quick."""

import functools
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from sddm_fast.errors import InputError, first_line
from sddm_fast.io.terminal import say


def option(text: str, panel: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False)


Backend = Annotated[str, option("auto, reference, cpu, triton or cuda.", "Hardware")]
Device = Annotated[str, option("auto, cpu, cuda, cuda:1, ...", "Hardware")]
Key = Annotated[
    str | None, option("The array in an .npz or HDF5 file, or the FITS extension.", "Data")
]
Layout = Annotated[str | None, option("An array's axes: hw, chw, hwc, nhw, nchw or nhwc.", "Data")]
Bands = Annotated[
    str | None, option("Band names, as u,g,r,i,z; joins FITS files named by band.", "Data")
]


def comma_list(text: str | None) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(",")) if text else ()


def _explain(error: BaseException) -> str | None:
    """A line for the errors that are not faults of ours."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror or error}. Mend that and repeat the command"
    out_of_memory = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and out_of_memory):
        return (
            f"out of memory ({first_line(error)[:80]}): lower --batch-size, and repeat the command"
        )
    return None


def reporting(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except KeyboardInterrupt:
            say("Interrupted. Repeat the command to go on from what was saved.", error=True)
            sys.exit(130)
        except Exception as error:
            if (line := _explain(error)) is None:
                raise
            say(f"error: {line}", error=True)
            sys.exit(1)

    return guarded


def application(*commands: Callable[..., None]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False, pretty_exceptions_enable=False, no_args_is_help=len(commands) > 1
    )
    for command in commands:
        app.command()(reporting(command))
    return app
