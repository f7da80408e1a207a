"""Checks the types of arguments, and converts them. The C++ code checks their values."""

import operator
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from tensortap._errors import ArgumentError, ArgumentTypeError
from tensortap._modes import ModeLike, modes

T = TypeVar("T")
PathLike = str | os.PathLike[str]
Regex = str | re.Pattern[str]
Progress = Callable[[int, int], None]
"""A callback that gets the amount of work done so far, and the total amount."""

_INLINE_FLAGS = {"a": re.A, "i": re.I, "m": re.M, "s": re.S, "x": re.X}


class Url(str):
    """A place in a bucket, such as "s3://bucket/runs/a". It has the methods of Path that we use."""

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self}/{name}")

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    def absolute(self) -> "Url":
        return self

    def resolve(self) -> "Url":
        return self


Location = Path | Url


def refuse(name: str, wanted: str, value: object) -> NoReturn:
    shown = repr(value) if isinstance(value, str | int | float | None) else type(value).__name__
    raise ArgumentTypeError(f"{name} must be {wanted}, not {shown[:80]}.")


def integer(name: str, value: Any) -> int:
    if isinstance(value, float) and value.is_integer():  # As in max_bytes=1e9.
        value = int(value)
    try:
        number = operator.index(value)
    except TypeError:
        refuse(name, "a whole number", value)
    if isinstance(value, bool):
        refuse(name, "a whole number", value)
    if abs(number) >= 2**63:
        raise ArgumentError(f"{name} must be below 2**63 in size.")
    return number


def optional_integer(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def integers(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return (integer(name, value),)
    return tuple(integer(f"each of {name}", item) for item in value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool) and type(value).__name__ not in ("bool", "bool_"):
        refuse(name, "True or False", value)
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ArgumentError(f"{name} must be valid Unicode, and {value!a} is not.") from None
    return value


def optional_text(name: str, value: object) -> str | None:
    return None if value is None else text(name, value)


def texts(name: str, value: object) -> tuple[str, ...]:
    """Accept one string or several."""
    if isinstance(value, str):
        return (text(name, value),)
    if not isinstance(value, Iterable):
        refuse(name, "a string or a list of strings", value)
    return tuple(text(f"each of {name}", item) for item in value)


def regex(name: str, value: object) -> str:
    """Return the pattern as text. The flags of a compiled pattern become inline flags."""
    if not isinstance(value, re.Pattern):
        return text(name, value)
    flags = "".join(letter for letter, bit in _INLINE_FLAGS.items() if value.flags & bit)
    return (f"(?{flags})" if flags else "") + text(name, value.pattern)


def regexes(name: str, value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    if isinstance(value, str) or not isinstance(value, Iterable):
        return (regex(name, value),)
    return tuple(regex(f"each of {name}", item) for item in value)


def optional_instance(name: str, value: object, wanted: type[T]) -> T | None:
    if value is not None and not isinstance(value, wanted):
        refuse(name, f"a tensortap.{wanted.__name__}", value)
    return value


def path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        refuse(name, "a string or a path", value)
    given = os.fsdecode(value)
    if not given or "\0" in given:
        raise ArgumentError(f"{name} must name a folder, and {given!r} does not.")
    if "://" in given:
        raise ArgumentError(f"{name} cannot be a URL. Name a local or mounted folder.")
    return Path(os.path.expanduser(given))


def location(name: str, value: object) -> Location:
    """Accept a path, or a URL in a bucket. No message repeats a URL that may hold a password."""
    given = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    # pathlib turns "s3://bucket" into "s3:/bucket".
    if not (match := re.fullmatch(r"(s3|gs|az)://?(.*)", given.strip(), re.IGNORECASE | re.DOTALL)):
        if "://" in given:
            raise ArgumentError(f"{name} must be a folder, or begin with s3://, gs:// or az://.")
        return path(name, value)
    bucket, *parts = text(name, match[2]).split("/")
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or "?" in match[2]:
        raise ArgumentError(
            f"{name} must look like {match[1]}://bucket/folder. Put credentials and options in"
            " environment variables, not in the URL."
        )
    if ".." in parts or not given.strip().isprintable():
        raise ArgumentError(f"{name} cannot hold '..' or control characters in a bucket.")
    return Url(
        "/".join([f"{match[1].lower()}://{bucket}", *(p for p in parts if p not in ("", "."))])
    )


def as_mode(mode: ModeLike) -> modes:
    if isinstance(mode, modes):
        return mode
    if isinstance(mode, str) and mode.upper() in modes.__members__:
        return modes[mode.upper()]
    raise ArgumentError(f"{mode!r} is no mode. Use tensortap.modes.TRAIN, EVAL, PREDICT or GLOBAL.")


def mode_number(mode: ModeLike | None) -> int | None:
    return None if mode is None else as_mode(mode).value
