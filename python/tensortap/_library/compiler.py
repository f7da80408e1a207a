"""Compiles the recorder library for one torch. See Note [The recorder library]."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

from tensortap._errors import DependencyError
from tensortap._library.installed_torch import InstalledTorch
from tensortap._text import note

LIBRARIES = Path(__file__).parents[1] / "_libs"
SOURCES = LIBRARIES / "source"
FILE_NAME = f"_capture{sysconfig.get_config_var('EXT_SUFFIX')}"
FLAGS = ["-std=c++20", "-O3", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-w"]

_PYTHON_HEADERS = Path(sysconfig.get_path("include"))
_SECONDS_BETWEEN_NOTES = 10


def find_compiler() -> list[str] | None:
    commands = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++", "c++"]
    return next((one for one in map(shlex.split, commands) if shutil.which(one[0])), None)


def has_python_headers() -> bool:
    return (_PYTHON_HEADERS / "Python.h").exists()


def check_tools(torch: InstalledTorch) -> list[str]:
    """Return the compiler's command, or raise an error that says what to install."""
    need = f"tensortap has to compile its recorder for torch {torch.version}, but"
    shipped = sorted(path.name.removeprefix("torch-") for path in LIBRARIES.glob("torch-*"))
    otherwise = ""
    if shipped:
        otherwise = f" These releases of torch need no compiler: {', '.join(shipped)}."
    if (compiler := find_compiler()) is None:
        cause = "no C++ compiler was found"
        if os.environ.get("CXX"):
            cause = f"the C++ compiler in CXX, {os.environ['CXX']!r}, was not found"
        raise DependencyError(
            f"{need} {cause}. Install g++ 12 or later (sudo apt-get install g++).{otherwise}"
        )
    if not has_python_headers():
        raise DependencyError(
            f"{need} Python's headers are not in {_PYTHON_HEADERS}. Install them "
            f"(sudo apt-get install python{sysconfig.get_python_version()}-dev).{otherwise}"
        )
    return compiler


def compile_library(torch: InstalledTorch, path: Path) -> None:
    """The file appears at `path` only once it is whole."""
    compiler, start = check_tools(torch), time.monotonic()
    note(f"compiling the recorder for torch {torch.version}. This takes about a minute, once.")
    headers = torch.folder / "include"
    # Torch's headers include the pybind11 that torch itself was built with.
    folders = [SOURCES, headers, headers / "torch/csrc/api/include", _PYTHON_HEADERS]
    compile_only = [*compiler, *FLAGS, *(f"-I{folder}" for folder in folders), "-c"]
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        work = Path(name)
        # Most of a file's compile time goes to its headers, so each folder is compiled as one file.
        parts = ["torch", "bindings"]
        for part in parts:
            files = sorted((SOURCES / "tensortap" / part).glob("*.cpp"))
            lines = (f'#include "tensortap/{part}/{file.name}"\n' for file in files)
            (work / f"{part}.cpp").write_text("".join(lines))
        _run_together([[*compile_only, f"{part}.cpp"] for part in parts], work)
        (work / "exports").write_text("{ global: PyInit_*; local: *; };")
        link = [*compiler, "-shared", "-s", *(f"{part}.o" for part in parts), "-o", FILE_NAME]
        link += ["-Wl,--version-script=exports", "-Wl,-rpath,$ORIGIN/..", "-ldl", "-pthread"]
        link += [f"-L{LIBRARIES}", "-ltensortap_core"]
        link += [f"-L{torch.folder / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"]
        _run_together([link], work)
        (work / FILE_NAME).replace(path)
    note(f"compiled the recorder in {time.monotonic() - start:.0f} s, into {path.parent}")


def _run_together(commands: list[list[str]], folder: Path) -> None:
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        jobs = []
        for command in commands:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            job = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))
            stack.callback(job.kill)  # After an error or Ctrl-C, nobody needs its result.
            jobs.append((job, log))
        for job, log in jobs:
            while job.poll() is None:
                try:
                    job.wait(_SECONDS_BETWEEN_NOTES)
                except subprocess.TimeoutExpired:
                    done = sum(one.poll() is not None for one, _ in jobs)
                    seconds = time.monotonic() - start
                    note(f"compiling: {done} of {len(jobs)} parts are done after {seconds:.0f} s")
            if job.returncode != 0:
                log.seek(0)
                lines = log.read().splitlines()
                errors = [line for line in lines if "error" in line][:5] or lines[-5:]
                raise DependencyError(
                    f"{commands[0][0]} failed to compile the recorder. It needs g++ 12 or later, "
                    "which you can name in CXX, and 4 GB of free memory. If this torch is newer "
                    "than tensortap, upgrade tensortap. The compiler said:\n" + "\n".join(errors)
                )
