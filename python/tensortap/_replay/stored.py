"""Keeps a replay's message beside the run, so that the report can show it with its incident."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path

from tensortap._finding import Finding
from tensortap._query.trial import Trial


def _file_of(trial: Trial, incident: Finding) -> Path | None:
    """The name depends on the finding, so that a later run in this folder does not get it."""
    if not isinstance(trial.path, Path):
        return None
    digest = hashlib.sha256(ascii(incident.message).encode()).hexdigest()[:12]
    return trial.path / f"replay-{incident.step}-{digest}.txt"


def store_replay(trial: Trial, incident: Finding, message: str) -> None:
    """A run that cannot be written can still be replayed."""
    for listed in trial.incidents():
        is_same = (listed.rule, listed.mode, listed.step) == (
            incident.rule,
            incident.mode,
            incident.step,
        )
        if is_same and (file := _file_of(trial, listed)):
            with contextlib.suppress(OSError):
                file.write_text(f"{message}\n", encoding="utf-8", errors="replace")


def stored_replay(trial: Trial, finding: Finding) -> str | None:
    with contextlib.suppress(OSError):
        if file := _file_of(trial, finding):
            return file.read_text(encoding="utf-8", errors="replace").strip()
    return None
