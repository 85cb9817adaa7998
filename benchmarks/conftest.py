"""Options, and the table of ratios that ends a run."""

import ctypes
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch

# (group, peer) → how many times faster than the peer we mean to be.
TARGETS = {
    "cpu": {
        ("manifold_step", "reference"): 15,
        ("manifold_step", "compiled"): 2.5,
        ("block_moments", "compiled"): 1,
        ("project", "compiled"): 1,
        ("restrict", "compiled"): 1,
        ("feature_pull", "reference"): 10,
        ("feature_pull", "compiled"): 3,
        ("training s2c", "eager"): 1,
        ("forward adm_afhq, no attention", "ncnn"): 2,
        **{
            (f"forward {name}", peer): 2
            for name in ("adm_afhq", "cifar10")
            for peer in ("eager", "eager channels-last", "compiled", "onnxruntime", "openvino")
        },
    },
    "cuda": {
        ("manifold_step", "reference"): 10,
        ("manifold_step", "compiled"): 1.5,
        ("manifold_step", "floor"): 0.5,
        ("feature_pull", "reference"): 8,
        ("training s2c", "eager"): 1,
        ("translation", "eager"): 2,
        ("translation", "compiled"): 1.2,
    },
}
OURS = ("cpu", "triton", "cuda", "ours")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_medians: dict[str, dict[str, float]] = defaultdict(dict)
_notes: list[str] = []


def pytest_addoption(parser):
    parser.addoption("--toy", action="store_true", help="tiny sizes, to check that it all runs")
    parser.addoption("--conversions", type=Path, help="a folder that keeps the peers' networks")


def pytest_configure(config):
    # glibc hands freed memory back, and the next call pays for its page faults. Peers with many
    # temporaries would pay most, so everyone gets a heap that keeps what it has.
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


@pytest.fixture(scope="session")
def conversions(request, tmp_path_factory):
    return request.config.getoption("--conversions") or tmp_path_factory.mktemp("conversions")


@pytest.fixture(scope="session")
def toy(request):
    return request.config.getoption("--toy")


@pytest.fixture(scope="session")
def device():
    return torch.device(DEVICE)


@pytest.fixture
def note(record_property):
    """For a figure that is not a time."""

    def add(line):
        _notes.append(line)
        record_property("note", line)

    return add


@pytest.fixture
def timed(benchmark, toy):
    """timed(group, contender, call, rounds) times the call, and returns its result."""

    def run(group, contender, call, rounds, warm_up=True):
        # Short GPU kernels run back to back, so that waiting for the device is not what is timed.
        repeats = 10 if DEVICE == "cuda" and rounds >= 100 else 1

        def finished():
            for _ in range(repeats):
                result = call()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            return result

        rounds = 1 if toy else rounds // repeats
        benchmark.group, benchmark.extra_info["calls_a_round"] = group, repeats
        warming = warm_up * (1 + rounds // 10)
        result = benchmark.pedantic(finished, rounds=rounds, warmup_rounds=warming)
        if benchmark.stats:
            _medians[group][contender] = benchmark.stats["median"] / repeats
        return result

    return run


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section(f"medians on {DEVICE}, {torch.get_num_threads()} threads")
    targets = {} if config.getoption("--toy") else TARGETS[DEVICE]
    for group, times in _medians.items():
        ours = min((seconds for name, seconds in times.items() if name in OURS), default=None)
        for name, seconds in times.items():
            line = f"{group:<32}{name:<24}{1e3 * seconds:>12.3f} ms"
            if ours and name not in OURS:
                line += f"{seconds / ours:>8.2f} x ours"
                if target := targets.get((group, name)):
                    line += f"   target {target}: {'met' if seconds / ours >= target else 'MISSED'}"
            terminalreporter.write_line(line)
    times = _medians.get("translation", {})
    plain = {name: seconds for name, seconds in times.items() if "ours" not in name}
    if plain and "ours" in times:
        best = min(plain, key=plain.get)
        _notes.append(
            f"translation: {plain[best] / times['ours']:.2f} x the strongest plain PyTorch, {best}"
        )
    for line in _notes:
        terminalreporter.write_line(line)
