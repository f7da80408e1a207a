"""Errors and warnings. Each error also derives from the built-in one that a caller expects."""

from __future__ import annotations

import sys
import warnings
from types import FrameType
from typing import TYPE_CHECKING

from tensortap._text import note

if TYPE_CHECKING:
    from tensortap._finding import Finding


class TensortapError(Exception):
    """The base of all of tensortap's errors.

    Example:
        >>> try:
        ...     trial.tensor("absent")
        ... except tt.TensortapError as error:
        ...     print(error)
        the run has no tensor 'absent'...
    """


class TensortapWarning(UserWarning):
    """The category of all of tensortap's warnings.

    Example:
        >>> warnings.simplefilter("error", tt.TensortapWarning)
    """

    text: str | None = None
    """The message without the prefix "tensortap: ", for the command, which prints its own."""


class NonFiniteError(TensortapError, FloatingPointError):
    """Raised when the watch finds a NaN or Inf and `on_nonfinite` is "raise".

    Args:
        finding: The watch's `Finding`. The error keeps it as the attribute `finding`.

    Example:
        >>> try:
        ...     with tt.Hook("runs/nan", on_nonfinite="raise") as hook:
        ...         hook.save_scalar("loss", float("nan"))
        ... except tt.NonFiniteError as error:
        ...     print(error.finding.step)
        0
    """

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class SpikeError(TensortapError):
    """Raised when the loss or the gradient norm spikes and `on_spike` is "raise".

    Args:
        finding: The watch's `Finding`. The error keeps it as the attribute `finding`.

    Example:
        >>> try:
        ...     with tt.Hook("runs/spike", on_spike="raise") as hook:
        ...         for loss in [2.1] * 30 + [7.1]:
        ...             hook.save_scalar("loss", loss)
        ...             hook.step()
        ... except tt.SpikeError as error:
        ...     print(error.finding.step)
        30
    """

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


class ArgumentError(TensortapError, ValueError):
    """An argument has a wrong value."""


class ArgumentTypeError(TensortapError, TypeError):
    """An argument has a wrong type."""


class NotFoundError(TensortapError, LookupError):
    """There is no such run, tensor, step, worker or reduction."""


class RunExistsError(TensortapError, FileExistsError):
    rank: int | None = None
    """The rank whose earlier files are in the way. None for other causes, such as a live job."""


class StorageError(TensortapError, OSError):
    """A file cannot be read or written, or a record is damaged."""


class DamagedValueError(StorageError):
    """One value is damaged. All others can be read."""


class BucketError(StorageError):
    """A request to a bucket has failed."""

    status: int | None = None
    """The HTTP status, if the server answered."""

    @property
    def is_rejection(self) -> bool:
        """Whether the server rejects the request itself, which an outage does not explain."""
        return self.status in (400, 401, 403, 404)


class WaitTimeoutError(TensortapError, TimeoutError):
    """The awaited steps did not end in time."""


class DependencyError(TensortapError, ImportError):
    """A package that this feature needs is missing, or has the wrong version."""


_prints_warnings = False


def print_warnings() -> None:
    """A script that does not know of tensortap may hide all warnings, or turn them into errors."""
    global _prints_warnings
    _prints_warnings = True


def warn(message: str) -> None:
    """Issue a warning that points at the user's own line, not at tensortap's or torch's."""
    if _prints_warnings:
        return note(message)
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("tensortap", "torch"):
        frame = frame.f_back
        level += 1
    warning = TensortapWarning(f"tensortap: {message}")
    warning.text = message
    warnings.warn(warning, stacklevel=level if frame else 1)
