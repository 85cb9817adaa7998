"""Messages and progress bars. File names are printed as they are, never read as markup."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str, error: bool = False) -> None:
    print(printable(text), file=sys.stderr if error else sys.stdout, flush=True)


@contextmanager
def progress_bar(
    title: str, total: float, done: int = 0, shown: bool = True, anywhere: bool = False
) -> Iterator[Callable[..., None]]:
    """Yields advance(amount, note). The bar needs a terminal, unless it is wanted `anywhere`."""
    if not (shown and (anywhere or sys.stderr.isatty())):
        yield lambda amount, note="": None
        return
    from rich import progress  # slow to import
    from rich.console import Console

    columns = (*progress.Progress.get_default_columns(), progress.TextColumn("{task.fields[note]}"))
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=total, completed=done, note="")
        yield lambda amount, note="": bar.update(task, advance=amount, note=note)
