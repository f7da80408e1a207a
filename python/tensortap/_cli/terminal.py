"""Prints tables, paragraphs, JSON and progress."""

from __future__ import annotations

import dataclasses
import enum
import json
import math
import os
import re
import shutil
import sys
import textwrap
import time
import unicodedata
from collections.abc import Sequence
from typing import Any

from tensortap._text import ERASE_LINE, note, printable


def paragraph(text: str, indent: str = "", *, fits: bool = False) -> None:
    """Wrap the text for a terminal. In a pipe, keep it on one line, so that grep can find it.

    With `fits`, it also wraps for a pipe if COLUMNS is set, as the tables beside it do.
    """
    text = indent + printable(text)
    if sys.stdout.isatty() or (fits and "COLUMNS" in os.environ):
        width = min(shutil.get_terminal_size().columns, 100)
        text = textwrap.fill(
            text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
    print(text)


def cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, tuple):
        return "x".join(map(str, value)) or "()"
    return printable(str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def screen() -> os.terminal_size:
    """A pipe has any width, so that grep finds whole names, unless COLUMNS is set."""
    return shutil.get_terminal_size((10_000, 0))


def table(
    rows: Sequence[dict[str, Any]],
    columns: Sequence[str],
    *,
    fits: bool = False,
    keeps: Sequence[str | None] = (),
) -> None:
    """Print the rows with numbers aligned to the right. Empty columns are left out.

    With `fits`, a table that is too wide loses columns from the right, but those of `keeps` last
    and from their end. The names in its first column are shortened.
    """
    cells = {
        name: [name, *(cell(row.get(name)) for row in rows)]
        for name in columns
        if any(row.get(name) is not None for row in rows)
    }
    # One huge name must not push every other row off the screen.
    widths = {name: min(max(map(_width, own)), 70) for name, own in cells.items()}
    if fits and cells:
        first, *others = cells

        def room() -> int:
            return screen().columns - sum(widths[name] + 2 for name in widths if name != first)

        ranks = {name: len(keeps) - keeps.index(name) if name in keeps else 0 for name in others}
        for name in sorted(reversed(others), key=ranks.__getitem__):
            if room() < min(widths[first], screen().columns // 2):
                del widths[name]
        cells[first] = [_shortened(text, room()) for text in cells[first]]
        widths[first] = min(widths[first], room())
    lines: list[list[str]] = [[] for _ in range(len(rows) + 1)]
    for name, width in widths.items():
        is_number = any(isinstance(row.get(name), int | float) for row in rows)
        for line, text in zip(lines, cells[name], strict=True):
            padding = " " * (width - _width(text))
            line.append(padding + text if is_number else text + padding)
    for line in lines:
        print("  ".join(line).rstrip())


def _shortened(name: str, width: int) -> str:
    """Keep the end and the first number, which tell a model's layers apart."""
    if _width(name) <= width:
        return name
    number = re.search(r"\d+\.", name)
    start = f"..{number[0]}" if number and number.start() < len(name) - width + 2 else ".."
    end = name[number.end() :] if number and start != ".." else name
    if start != ".." and _width(start + end) > width:
        start += ".."
    while end and _width(start + end) > width:
        end = end[1:]
    return start + end


def _plain(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no such number.
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    if isinstance(value, enum.Enum):
        return value.name.lower()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if dataclasses.is_dataclass(value):
        return _plain(vars(value))
    return value


def as_json(value: object) -> str:
    return json.dumps(_plain(value), allow_nan=False)


def print_json(value: object) -> None:
    print(as_json(value), flush=True)


class Progress:
    """Shows slow work's progress on stderr: as a bar on a terminal, else as occasional lines."""

    def __init__(self, verb: str) -> None:
        self._verb = verb
        self._is_terminal = sys.stderr.isatty()
        self._start = time.monotonic()
        self._next = self._start + (1 if self._is_terminal else 5)

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if now < self._next or done <= 0 or total <= 0:
            return
        self._next = now + (0.1 if self._is_terminal else 10)
        share = min(done / total, 1)
        text = f"{share:.0%}, about {(now - self._start) * (1 / share - 1):,.0f} s left"
        if self._is_terminal:
            bar = ("#" * round(20 * share)).ljust(20, "-")
            print(f"{ERASE_LINE}{self._verb} [{bar}] {text}", end="", file=sys.stderr, flush=True)
        else:
            note(f"{self._verb}: {text}")

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_terminal:
            print(ERASE_LINE, end="", file=sys.stderr, flush=True)
