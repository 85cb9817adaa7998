"""python benchmarks/gpu_report.py: builds, checks and times everything on this machine, offline.

It works on a copy of the checkout, needs no install of it, and goes on past a failing part.
With no GPU it runs the same parts on the CPU.
"""

import argparse
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
GPU = torch.cuda.is_available()
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
DOCTOR = [sys.executable, "-m", "sddm_fast.doctor"]
ON_GPU = "(triton or cuda) and not compile_without"
# Seconds for each stage. Together they stay under eight minutes.
BUILD, CHECKS, TIMINGS = 80, 130, {"ops": 70, "network": 70, "translation": 110}
_LOG_LINES = 60


class Report:
    def __init__(self, folder: Path, path: Path, toy: bool) -> None:
        self.folder, self.path, self.toy = folder, path, toy
        self.parts: dict[str, dict[str, Any]] = {}
        self.machine = describe_machine()

    def run(self, name: str, command: list[str], seconds: float, **environment: str) -> None:
        began = time.monotonic()
        variables = (
            os.environ | {"PYTHONPATH": str(self.folder), "HF_HUB_OFFLINE": "1"} | environment
        )
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                process = subprocess.Popen(
                    command, cwd=self.folder, env=variables, stdout=log, stderr=log, process_group=0
                )
            except FileNotFoundError:
                status = f"failed: {command[0]} was not found"
            else:
                status = finish(process, seconds * (1 if GPU else 4))
            log.seek(0)
            lines = log.read().replace(str(self.folder), ".").splitlines()[-_LOG_LINES:]
        self.parts[name] = {
            "status": status,
            "seconds": round(time.monotonic() - began),
            "log": lines,
        }
        print(f"{name}: {status} in {self.parts[name]['seconds']} s", flush=True)

    def build(self) -> None:
        targets = "-DCMAKE_CUDA_ARCHITECTURES=native" if GPU else "-DSDDM_CUDA=OFF"
        install = ["-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index"]
        command = [sys.executable, *install, "--upgrade", "--target", "installed", "."]
        # The build leaves the kernels beside the source. If it fails, Triton still runs from there.
        self.run("build", command, BUILD, CMAKE_ARGS=targets)

    def check(self) -> None:
        """The parts run side by side: most of their time goes to compiling, on one core each."""
        wanted = ON_GPU if GPU else "cpu and authors"
        tests = [self.folder / "tests/sampling/test_translate.py"]
        tests += sorted(self.folder.glob("tests/ops/test_*.py")) + [
            self.folder / "tests/test_gpu.py"
        ]
        parts = {"doctor": DOCTOR}
        if GPU:
            parts |= {path.stem: [*PYTEST, str(path), "-k", wanted] for path in tests}
            for tool in ("memcheck", "racecheck"):
                sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
                parts[tool] = [*sanitizer, *DOCTOR]
        else:
            parts["tests"] = [*PYTEST, "tests/ops/test_step.py", "-k", wanted]
        # Torch's allocator would hide a stray access inside one of its large blocks.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        with ThreadPoolExecutor(len(parts)) as pool:
            for name, command in parts.items():
                more = uncached if name.endswith("check") else {}
                pool.submit(self.run, name, command, CHECKS, OMP_NUM_THREADS="1", **more)

    def time(self, topic: str, seconds: float) -> None:
        results = self.folder / f"{topic}.json"
        # Compiling a whole network takes about a minute, so it is done once, for the translation.
        slow = self.toy or topic == "network"
        left_out = ["cifar10", "onnxruntime", "openvino", "paper", *["compiled"] * slow]
        options = ["-k", f"not ({' or '.join(left_out)})", f"--benchmark-json={results}"]
        command = [*PYTEST, f"benchmarks/test_{topic}.py", "--benchmark-quiet", *options]
        self.run(topic, command + ["--toy"] * self.toy, seconds)
        with suppress(OSError, ValueError):
            self.parts[topic]["median_seconds"] = {
                b["name"]: b["stats"]["median"] / b["extra_info"]["calls_a_round"]
                for b in json.loads(results.read_text())["benchmarks"]
            }

    def save(self) -> None:
        content = {"machine": self.machine, "toy": self.toy, "parts": self.parts}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(content, indent=1) + "\n")


def finish(process: subprocess.Popen, seconds: float) -> str:
    no_tests_chosen = 5
    try:
        return "passed" if process.wait(seconds) in (0, no_tests_chosen) else "failed"
    except subprocess.TimeoutExpired:
        # Interrupted, pytest still reports what it has done.
        os.killpg(process.pid, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return "ran out of time"


def describe_machine() -> dict[str, Any]:
    return {
        "date": time.strftime("%Y-%m-%d"),
        "gpu": torch.cuda.get_device_name() if GPU else None,
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "cuda": torch.version.cuda,
        **{d.name: d.version for d in distributions() if d.name in ("torch", "triton", "numpy")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/gpu_report.json")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check that it all runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in ("sddm_fast", "csrc", "tests", "benchmarks"):
            built = shutil.ignore_patterns("*.so", "__pycache__")
            shutil.copytree(ROOT / name, Path(folder, name), ignore=built)
        for name in ("setup.py", "pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, folder)
        report = Report(Path(folder), arguments.out, arguments.toy)
        try:
            report.build()
            report.check()
            for topic, seconds in TIMINGS.items():
                report.save()
                report.time(topic, seconds)
        finally:
            report.save()
    print(f"Wrote {arguments.out}")
    sys.exit(any(part["status"] != "passed" for part in report.parts.values()))


if __name__ == "__main__":
    main()
