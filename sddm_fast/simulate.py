"""python -m sddm_fast.simulate"""

from pathlib import Path
from typing import Annotated

import psutil
import typer

from sddm_fast.command import application, option
from sddm_fast.io.terminal import progress_bar, say


def simulate(
    out: Annotated[Path, option("Gets sdss.npy, cfhtls.npy and catalogue.csv.")],
    count: Annotated[int, typer.Option(min=1, help="Pairs of stamps.")] = 4000,
    seed: Annotated[int, typer.Option(min=0, help="Another seed gives another sky.")] = 0,
    hard: Annotated[
        bool, option("Add spiral arms, saturation, correlated noise and more varied nights.")
    ] = False,
    processes: Annotated[
        int | None, typer.Option(min=1, help="By default, one for each core.")
    ] = None,
) -> None:
    """Simulate SDSS and CFHTLS stamps of the same galaxies."""
    from sddm_fast.simulation.pairs import write_pairs

    with progress_bar("simulating", count) as advance:
        write_pairs(
            out, count, seed, advance, hard, processes or psutil.cpu_count(logical=False) or 1
        )
    say(f"Wrote {count} pairs to {out}")


if __name__ == "__main__":
    application(simulate)()
