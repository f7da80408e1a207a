"""Finds the recorder library that fits the installed torch, and compiles it if there is none.

Note [The recorder library]
Torch's C++ ABI changes with each minor release, so the part of tensortap that includes torch's
headers is a library of its own: the module `tensortap._capture`. A wheel has one for each minor
release that it knows. For any other torch, it is compiled from the sources in the package, and kept
in the user's cache.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib
import importlib.util
import os
import platform
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType

from tensortap._errors import DependencyError
from tensortap._library import compiler
from tensortap._library.installed_torch import InstalledTorch, find_torch
from tensortap._text import note


def require_torch() -> None:
    """Make sure that recording is possible, or raise an error that says what to install."""
    importlib.import_module("tensortap._capture")


def load() -> ModuleType:
    torch = find_torch()
    try:
        importlib.import_module("torch")  # It loads the libraries that ours links to.
    except ImportError as error:
        raise DependencyError(f"recording needs torch, whose import failed: {error}") from error
    if shipped := shipped_library(torch):
        # A distribution may have built this release with other options than PyTorch's own.
        with contextlib.suppress(ImportError):
            return _import(shipped)
    path = cached_library(torch)
    try:
        return _import(path)
    except ImportError as error:
        raise DependencyError(
            f"the recorder that was compiled for torch {torch.version} does not load: {error}. "
            f"Delete {path.parent}, and set CXX to a compiler like the one that built torch."
        ) from error


def shipped_library(torch: InstalledTorch) -> Path | None:
    """The package's library for exactly this build, or else for its minor release."""
    versions = [torch.version, torch.minor] if torch.is_release else [torch.version]
    paths = (compiler.LIBRARIES / f"torch-{version}" / compiler.FILE_NAME for version in versions)
    return next((path for path in paths if path.exists()), None)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tensortap"


def path_in_cache(torch: InstalledTorch) -> Path:
    """Machines that share a home folder, and releases of tensortap, each get a library."""
    digest = hashlib.sha256(repr([torch.build, platform.libc_ver(), compiler.FLAGS]).encode())
    for source in sorted(compiler.SOURCES.rglob("*.*")):
        digest.update(source.read_bytes())
    name = f"torch-{torch.version}-{digest.hexdigest()[:16]}"
    return cache_folder() / "recorders" / name / compiler.FILE_NAME


def cached_library(torch: InstalledTorch) -> Path:
    """Compile the library unless the cache has it. Of many processes, only the first compiles."""
    path = path_in_cache(torch)
    if path.exists():
        return path
    compiler.check_tools(torch)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.parent / "lock", "w") as lock:
            _take_lock(lock.fileno())
            if not path.exists():
                compiler.compile_library(torch, path)
    except OSError as error:
        raise DependencyError(
            f"the recorder for torch {torch.version} cannot be compiled into the cache: {error}. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
    return path


def _take_lock(file: int) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        note("waiting for another process, which is compiling the recorder.")
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError:
        pass  # Some cluster file systems have no locks. Each process then compiles for itself.


def _import(path: Path) -> ModuleType:
    loader = ExtensionFileLoader("tensortap._capture", str(path))
    module = importlib.util.module_from_spec(ModuleSpec(loader.name, loader, origin=loader.path))
    loader.exec_module(module)
    module.__file__ = loader.path
    return module
