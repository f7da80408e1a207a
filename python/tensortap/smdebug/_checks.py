"""Checks arguments, and raises smdebug's exceptions."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from tensortap import _arguments as check
from tensortap._errors import TensortapError
from tensortap._modes import modes
from tensortap.smdebug.core.modes import ModeKeys
from tensortap.smdebug.exceptions import (
    SMDebugError,
    SMDebugRuntimeError,
    SMDebugTypeError,
    SMDebugValueError,
)

NO_PROFILER = "tensortap does not have smdebug's profiler. Use torch.profiler."


@contextlib.contextmanager
def translated(context: str = "") -> Iterator[None]:
    """Turn tensortap's errors into smdebug's, and put `context` before their message."""
    try:
        yield
    except TensortapError as error:
        if isinstance(error, SMDebugError) and not context:
            raise
        if isinstance(error, TypeError):
            raise SMDebugTypeError(f"{context}{error}") from None
        if isinstance(error, ValueError):
            raise SMDebugValueError(f"{context}{error}") from None
        raise SMDebugRuntimeError(f"{context}{error}") from None


def core_mode(mode: object) -> modes:
    if not isinstance(mode, ModeKeys):
        raise SMDebugValueError(
            f"{mode!r} is no mode. Use tensortap.smdebug.modes.TRAIN, EVAL, PREDICT or GLOBAL."
        )
    return modes[mode.name]


def mode_to_read(mode: object) -> modes:
    """smdebug's manual gives None as the default, which means all modes."""
    return modes.GLOBAL if mode is None else core_mode(mode)


def run_location(name: str, value: Any) -> str:
    """Return the folder, or the URL in a bucket, as text."""
    with translated():
        location = check.location(name, value)
    return location if isinstance(location, str) else os.path.expanduser(os.fsdecode(value))


def whole_number(name: str, value: object) -> int:
    """Accept an integer, or one that is written as text."""
    if isinstance(value, str):
        for parse in (int, float):
            with contextlib.suppress(ValueError):
                value = parse(value)
                break
    try:
        return check.integer(name, value)
    except TensortapError as error:
        raise SMDebugValueError(str(error)) from None


def flat_texts(name: str, value: object) -> list[str]:
    """Accept one string, or nested lists of strings, and return a flat list."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, Iterable) or isinstance(value, dict):
        raise SMDebugTypeError(f"{name} must be a string or a list of strings, not {value!r}.")
    return [text for item in value for text in flat_texts(name, item)]
