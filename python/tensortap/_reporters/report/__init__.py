"""A run as one HTML file that works offline."""

from __future__ import annotations

import html
import importlib
import json
import os
import re
import uuid
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from tensortap._errors import DependencyError, StorageError
from tensortap._query.trial import Trial
from tensortap._reporters.report._contents import contents_of
from tensortap._text import printable

__all__ = ["write_report"]


def write_report(
    trial: Trial, path: Path, progress: Callable[[int, int], None] | None = None
) -> None:
    """Write the report to `path`. A file there is replaced only once the new one is whole.

    `progress` is given the amount of work done, and its total.
    """
    library = _plotting_library()
    target = Path(os.path.realpath(path))
    draft = target.parent / f".tensortap-{uuid.uuid4().hex}"
    # Before the long part, so that a wrong path fails at once.
    _or_refuse(path, lambda: _create(draft, target))
    try:
        title = printable(str(trial.path))
        contents = contents_of(trial, progress or (lambda done, total: None))
        page = _page(title, library, json.dumps(contents, separators=(",", ":"), allow_nan=False))
        _or_refuse(path, lambda: draft.write_text(page, encoding="utf-8"))
        _or_refuse(path, lambda: draft.replace(target))
    finally:
        draft.unlink(missing_ok=True)


def _plotting_library() -> str:
    try:
        plotly = importlib.import_module("plotly.offline")
    except ImportError as error:
        raise DependencyError(
            "the report needs plotly. Run: pip install 'tensortap[report]'"
        ) from error
    return str(plotly.get_plotlyjs())


def _create(draft: Path, target: Path) -> None:
    if target.exists() and not target.is_file():
        raise OSError("it is a folder or a device")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft.touch()


def _or_refuse(path: Path, action: Callable[[], object]) -> None:
    try:
        action()
    except OSError as error:
        raise StorageError(
            f"cannot write the report to {str(path)!r}: {error.strerror or error}."
            " Name a file in a folder that can be written."
        ) from error


def _page(title: str, library: str, contents: str) -> str:
    def read(name: str) -> str:
        return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")

    parts = {
        "title": html.escape(title),
        "style": read("page.css"),
        "library": library,
        # With no "<" left, no name can end the script element.
        "contents": contents.replace("<", "\\u003c"),
        "script": "\n".join(map(read, ("charts.js", "heat_map.js", "tensor.js", "page.js"))),
    }
    # One pass, so that a name is never taken for a slot.
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], read("page.html"))
