"""The command `run`. See Note [Recording a script with no edit]."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from pathlib import Path
from typing import Any, NoReturn

from tensortap import _arguments as check
from tensortap import _library, _run, _store
from tensortap._errors import ArgumentError, NotFoundError, RunExistsError
from tensortap._library.installed_torch import find_torch
from tensortap._record.options import HookOptions, parse_options
from tensortap._run.settings import Settings
from tensortap._run.summary import last_write, open_run


def run(options: argparse.Namespace) -> NoReturn:
    """Refuse any mistake now, since the script may then run for days."""
    arguments, given = _python_arguments(options), _hook_options(options)
    parsed = parse_options(given)
    _store.check_options(parsed)
    _store.check_collection_names(parsed)
    folder = check.location("-o", options.output).absolute()
    settings = Settings(str(folder), given, os.getpid(), os.getcwd(), [])
    _check_is_free(settings.folders()[0], given)
    settings.earlier_writes = [last_write(one) for one in settings.folders()]
    torch = find_torch()
    if not _library.shipped_library(torch):
        _library.cached_library(torch)

    startup = str(Path(_run.__file__).with_name("startup"))
    path = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **settings.as_variable(), "PYTHONPATH": path}
    os.execve(sys.executable, [sys.executable, *_own_python_flags(), *arguments], environment)


def _python_arguments(options: argparse.Namespace) -> list[str]:
    if options.python_module:
        return ["-m", *options.python_module, *options.script]
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise ArgumentError("name the script to run, as in: tensortap run -o runs/a train.py")
    if os.path.exists(words[0]):
        return list(words)
    if Path(words[0]).name.rstrip("0123456789.") == "python":
        return list(words[1:])
    # Launchers such as torchrun and accelerate are Python scripts too.
    folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if program := shutil.which(words[0], path=folders):
        return [program, *words[1:]]
    raise NotFoundError(f"there is no script {words[0]!r}. For a module, write -m before its name.")


def _own_python_flags() -> list[str]:
    """Torchrun starts `python -u -m tensortap`, and the -u is meant for the script."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    return flags[:-1] if flags[-1:] == ["-m"] else []


def _hook_options(options: argparse.Namespace) -> dict[str, Any]:
    given = {
        name: value
        for name, value in vars(options).items()
        if name in HookOptions.__annotations__ and value is not None
    }
    for name, off in (("watch", False), ("on_spike", None)):
        if given.get(name) == "off":
            given[name] = off
    if names := given.get("include_collections"):
        given["include_collections"] = [one.strip() for one in ",".join(names).split(",")]
    return given


def _check_is_free(folder: check.Location, given: dict[str, Any]) -> None:
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
    trial = open_run(folder)
    is_taken = trial is not None and f"worker_{_store.launched_rank()}" in trial.workers()
    if is_taken and "overwrite" not in given and "resume_from_step" not in given:
        raise RunExistsError(
            f"{folder} already holds a run. Name another folder, or add --overwrite to replace the "
            "run, or --resume-from-step N to continue it."
        )
