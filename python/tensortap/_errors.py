"""Errors and warnings. Each error is also the built-in one that a caller would expect."""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from types import FrameType

    from tensortap._finding import Finding


class TensortapError(Exception):
    """The base of all of tensortap's errors."""


class TensortapWarning(UserWarning):
    """The category of all of tensortap's warnings."""


class NonFiniteError(TensortapError, FloatingPointError):
    """The watch found a NaN or Inf, and `on_nonfinite` is "raise"."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class ArgumentError(TensortapError, ValueError):
    pass


class ArgumentTypeError(TensortapError, TypeError):
    pass


class NotFoundError(TensortapError, LookupError):
    pass


class RunExistsError(TensortapError, FileExistsError):
    rank: int | None = None
    """The rank whose earlier files are in the way. None for other causes, such as a live job."""


class StorageError(TensortapError, OSError):
    pass


class WaitTimeoutError(TensortapError, TimeoutError):
    pass


class DependencyError(TensortapError, ImportError):
    pass


def warn(message: str) -> None:
    """Warn at the user's own line, above all frames of ours and of torch."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("tensortap", "torch"):
        frame = frame.f_back
        level += 1
    warnings.warn(f"tensortap: {message}", TensortapWarning, stacklevel=level if frame else 1)
