"""The command `doctor`."""

from __future__ import annotations

import argparse
import platform
import subprocess
import tempfile
from collections.abc import Callable

from tensortap import _library, _store
from tensortap._cli.terminal import print_json
from tensortap._errors import DependencyError, TensortapError
from tensortap._library import compiler
from tensortap._library.installed_torch import find_torch
from tensortap._query.trial import Trial
from tensortap._record.hook import attach
from tensortap._text import printable


def doctor(options: argparse.Namespace) -> int:
    checks: dict[str, Callable[[], str]] = {
        "tensortap": lambda: f"{_store.VERSION}, on Python {platform.python_version()}",
        "torch": _describe_torch,
        "compiler": _describe_compiler,
        "recorder": _prepare_recorder,
        "GPU kernels": _prepare_kernels,
        "cache": _describe_cache,
    }
    results: dict[str, str] = {}
    problems: list[str] = []
    for name, check in checks.items():
        is_blocked = problems and name in ("recorder", "GPU kernels")
        try:
            results[name] = "not tried" if is_blocked else check()
        except TensortapError as error:
            results[name] = f"FAILED: {error}"
            problems.append(name)
        if not options.json:
            print(f"{name:<12} {results[name]}", flush=True)
    if options.json:
        print_json({**results, "problems": problems})
    return 1 if problems else 0


def _describe_torch() -> str:
    torch = find_torch()
    return f"{torch.version}, in {printable(str(torch.folder))}"


def _describe_compiler() -> str:
    if (command := compiler.find_compiler()) is None:
        return "none found; one is needed only if the package has no recorder for this torch"
    output = subprocess.run([*command, "--version"], capture_output=True, text=True, check=False)
    headers = "" if compiler.has_python_headers() else "; Python's headers are missing"
    return (output.stdout.partition("\n")[0] or command[0]) + headers


def _prepare_recorder() -> str:
    _library.require_torch()
    import torch

    from tensortap import _capture

    model = torch.nn.Linear(2, 2)
    with tempfile.TemporaryDirectory() as folder:
        with attach(model, folder):
            model(torch.ones(2)).sum().backward()
        if not Trial(folder).has_tensor("gradient/weight"):
            raise DependencyError("it loads, but has not recorded a trial step. Report this.")
    is_shipped = _capture.__file__.startswith(str(compiler.LIBRARIES))
    origin = "came with the package" if is_shipped else "was compiled on this machine"
    return f"works, and {origin}: {printable(_capture.__file__)}"


def _prepare_kernels() -> str:
    import torch

    if not torch.cuda.is_available():
        build = "finds no GPU" if torch.version.cuda else "is no CUDA build"
        return f"not needed, since this torch {build}"
    if not torch.version.cuda:
        return "none for this kind of GPU, on which torch's own ops reduce the tensors"
    capabilities = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    architectures = sorted(10 * major + minor for major, minor in capabilities)
    for architecture in architectures:
        _store.compile_kernels(architecture)
    names = ", ".join(f"sm_{architecture}" for architecture in architectures)
    return f"compiled for {names}, in float32, bfloat16 and float16"


def _describe_cache() -> str:
    folder = _library.cache_folder()
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return f"{printable(str(folder))}, {size / 1e6:.1f} MB; deleting it is safe"
