"""python -m sddm_fast.sample"""

from dataclasses import asdict, dataclass
from pathlib import Path

from sddm_fast.command import application
from sddm_fast.errors import InputError
from sddm_fast.io.terminal import say
from sddm_fast.jobs.job import Handling, Job
from sddm_fast.models.hints import Hints
from sddm_fast.options import backend_option, device_option, option
from sddm_fast.sampling.settings import Settings
from sddm_fast.start import importing

_FAILURES_SHOWN = 50


@dataclass(frozen=True)
class Request:
    inputs: list[Path] | None = option("Files and folders.", argument=True)
    model: str = option("A run, hub id, folder, checkpoint, sdss-to-cfhtls or cfhtls.", None, "")
    out: Path | None = option("The folder for results. Repeat the command to finish it.")
    demo: bool = option("Run a demo: --demo, or --demo galaxies.", None, False)
    trace: bool = option("Record and plot SDDM's norms, weights and PNI.", None, False)
    device: str = device_option()
    backend: str = backend_option()


def sample(request: Request, settings: Settings, handling: Handling, hints: Hints) -> None:
    """Translate pictures, arrays or FITS images."""
    if not request.demo and not (request.inputs and request.model and request.out):
        raise InputError("give INPUT, --model and --out, or try --demo")
    demo = " ".join(map(str, request.inputs)) if request.inputs else "paintings"
    job = Job(
        request.inputs or [],
        request.model,
        request.out or Path("demo", demo),
        settings.given(),
        asdict(hints),
        request.trace,
        request.device,
        request.backend,
        **asdict(handling),
    )

    with importing():
        from sddm_fast.jobs.demo import run_demo
        from sddm_fast.jobs.run import run_job

    failures = run_demo(demo, job) if request.demo else run_job(job)
    for line in failures[:_FAILURES_SHOWN]:
        say(f"error: {line}", error=True)
    if len(failures) > _FAILURES_SHOWN:
        say(f"... and {len(failures) - _FAILURES_SHOWN} more inputs failed", error=True)
    if failures:
        raise SystemExit(1)


if __name__ == "__main__":
    application(sample)()
