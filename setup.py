"""Builds the package. CMake compiles the torch-free core, so the build needs no torch.

TENSORTAP_TORCH_FOLDERS may list folders of torch, as PATH does. The package then also gets a
recorder library for each, as a released wheel has. CMAKE_ARGS is passed on to CMake.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
ADD_RECORDER = """
import pathlib, sys
from tensortap._library import compiler, installed_torch
torch = installed_torch.InstalledTorch(pathlib.Path(sys.argv[1]))
folder = compiler.LIBRARIES / f"torch-{torch.minor if torch.is_release else torch.version}"
folder.mkdir()
compiler.compile_library(torch, folder / compiler.FILE_NAME)
"""


class BuildWithCMake(build_ext):
    def run(self) -> None:
        if os.environ.get("TENSORTAP_ALREADY_BUILT"):  # scripts/build has run CMake itself.
            return
        import pybind11

        if not any(map(shutil.which, [*os.environ.get("CXX", "").split()[:1], "c++", "g++"])):
            sys.exit(
                "Building tensortap from source needs a C++ compiler. Install a wheel instead, or "
                "g++ 12 or later, as with: sudo apt-get install g++"
            )
        site = ROOT / "python" if self.inplace else Path(self.build_lib).resolve()
        build = Path(self.build_temp).resolve()
        cores = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        # Each install has its tools in a new folder, so CMake must forget an earlier one.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        shutil.rmtree(site / "tensortap" / "_libs", ignore_errors=True)
        options = ["-GNinja", "-DTENSORTAP_PYTHON=ON", "-DTENSORTAP_TORCH=OFF"]
        options += ["-DCMAKE_INSTALL_MESSAGE=NEVER"]
        options += [f"-DPython_EXECUTABLE={sys.executable}"]
        options += [f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
        options += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        run("cmake", "-S", ROOT, "-B", build, *options)
        run("cmake", "--build", build, "--parallel", cores, "--target", "_store")
        run("cmake", "--install", build, "--component", "python", "--prefix", site, "--strip")
        for folder in filter(None, os.environ.get("TENSORTAP_TORCH_FOLDERS", "").split(os.pathsep)):
            run(sys.executable, "-B", "-c", ADD_RECORDER, Path(folder).resolve(), cwd=site)


def run(*command: str | Path, cwd: Path = ROOT) -> None:
    if subprocess.run(command, cwd=cwd, check=False).returncode != 0:
        sys.exit("The build of tensortap has failed, for the reason that is given above.")


setup(
    version=re.findall(r"tensortap VERSION ([\d.]+)", (ROOT / "CMakeLists.txt").read_text())[0],
    ext_modules=[Extension("tensortap._store", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)
