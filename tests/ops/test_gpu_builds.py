"""What can be learnt about the GPU kernels from their compilers."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT, finish, python

import sddm_fast

STREAMING = {
    "moments",
    "project",
    "restrict",
    "measure",
    "advance",
    "plain",
    "finish",
    "activate",
    "part_gradients",
    "input_gradient",
}


def test_triton_kernels_compile_without_spills():
    pytest.importorskip("triton")
    sources = (Path(sddm_fast.__file__).parent / "ops" / "triton").glob("*.py")
    every = {
        name for path in sources for name in re.findall(r"def (\w+_kernel)\(", path.read_text())
    }
    for process in [python(Path(__file__).with_name("compile_triton.py"), sm) for sm in (80, 90)]:
        results = json.loads(finish(process).splitlines()[-1])
        assert {result["kernel"] for result in results} == every
        assert [
            result for result in results if result["spills"] or result["shared"] > 99 * 1024
        ] == []
        wide = {(r["kernel"], r["type"]) for r in results if r["wide_loads"]}
        assert wide >= {
            (f"{name}_kernel", t) for name in STREAMING for t in ("float32", "float16", "bfloat16")
        }


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_cuda_kernels_compile_without_spills(tmp_path):
    targets = [f"-gencode=arch=compute_75,code=sm_{sm}" for sm in (75, 80, 90)]
    command = [
        "nvcc",
        "-std=c++17",
        "-O3",
        f"-I{ROOT / 'csrc'}",
        *targets,
        "--threads=2",
        "-Xptxas=-v",
        "--keep",
        "--fatbin",
    ]
    log = subprocess.run(
        [*command, ROOT / "csrc/cuda/kernels.cu"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    ).stderr
    assert all(f"'sm_{sm}'" in log for sm in (75, 80, 90))
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
    kernels = next(tmp_path.glob("*.ptx")).read_text().split(".entry ")[1:]
    streaming = [k for k in kernels if not re.match(r"\w*(min_norm|noise|mix)", k)]
    assert len(streaming) == 36
    assert all(
        re.search(r"ld\.global\S*\.(v4\.[a-z]32|v2\.[a-z]64)", kernel) for kernel in streaming
    )
