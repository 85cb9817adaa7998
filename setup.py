"""Builds the kernels with CMake. Everything else is declared in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
NO_COMPILER = """
sddm_fast needs a C++17 compiler (GCC or Clang) to build its kernels, and found none.
Install one (Debian, Ubuntu: apt install g++; macOS: xcode-select --install), or set
SDDM_FAST_NO_KERNELS=1 to install with the slower reference backend alone.
"""


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        compilers = os.environ.get("CXX", "").split()[:1] or ["c++", "g++", "clang++"]
        if not any(map(shutil.which, compilers)):
            raise SystemExit(NO_COMPILER)
        target = Path(self.get_ext_fullpath(extension.name)).resolve()
        configure = [
            *("cmake", "--fresh", "-G", "Ninja", "-B", self.build_temp),
            *("-S", str(ROOT)),
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={target.parent}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DPYBIND11_INCLUDE={pybind11.get_include()}",
            *os.environ.get("CMAKE_ARGS", "").split(),
        ]
        try:
            self.make(configure)
        except subprocess.CalledProcessError:
            # An nvcc may refuse the compiler or an architecture. Triton serves a GPU without it.
            print("sddm_fast: building again, without the CUDA kernels", file=sys.stderr)
            self.make([*configure, "-DSDDM_CUDA=OFF"])
        # In a checkout, `python -m sddm_fast` imports the source, so that needs the kernels too.
        beside_source = ROOT / "sddm_fast" / target.name
        if beside_source != target:
            beside_source.unlink(missing_ok=True)  # a running process may have it mapped
            shutil.copy(target, beside_source)

    def make(self, configure: list[str]) -> None:
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


kernels = [] if os.environ.get("SDDM_FAST_NO_KERNELS") else [Extension("sddm_fast._native", [])]
setup(ext_modules=kernels, cmdclass={"build_ext": CMakeBuild})
