"""Describes an installed torch without importing it, which takes seconds."""

from __future__ import annotations

import importlib.util
import re
import runpy
from pathlib import Path

from tensortap._errors import DependencyError

_OLDEST = (2, 11)


class InstalledTorch:
    """The package `torch` in the given folder."""

    def __init__(self, folder: Path) -> None:
        facts = runpy.run_path(str(folder / "version.py"))
        self.folder = folder
        self.version: str = facts["__version__"]
        self.minor = ".".join(self.version.split(".")[:2])
        # A nightly or a vendor's build, such as 2.14.0a0+git1234, has an ABI of its own.
        self.is_release = bool(re.fullmatch(r"[\d.]+(\+[\w.]+)?", self.version))
        self.build = f"{self.version} {facts.get('git_version')} {facts.get('debug')}"


def find_torch() -> InstalledTorch:
    spec = importlib.util.find_spec("torch")
    # A script's own torch.py, or a folder that was left behind, is not torch either.
    if spec is None or not spec.origin or not Path(spec.origin).with_name("version.py").exists():
        raise DependencyError(
            "recording needs torch, which is not installed. Run: pip install 'torch>=2.11'"
        )
    torch = InstalledTorch(Path(spec.origin).parent)
    if tuple(map(int, torch.minor.split("."))) < _OLDEST:
        raise DependencyError(
            f"recording needs torch 2.11 or later, and this is {torch.version}. "
            "Run: pip install --upgrade torch"
        )
    return torch
