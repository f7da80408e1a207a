"""Formats names and counts for messages, and writes messages to stderr."""

import io
import sys
from collections.abc import Sequence

ERASE_LINE = "\r\x1b[K"


def printable(text: str) -> str:
    """Escape control and direction characters, so that a name cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def abridged(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(printable(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def note(message: str) -> None:
    erase = ERASE_LINE if sys.stderr is not None and sys.stderr.isatty() else ""
    write_to_stderr(f"{erase}tensortap: {printable(message)}\n")


def write_to_stderr(text: str) -> None:
    """A message that cannot be written must not change the exit status."""
    try:
        if sys.stderr is not None:
            sys.stderr.write(text)
            sys.stderr.flush()
    except OSError:
        sys.stderr = io.StringIO()  # Python's own flush at exit would fail too.
