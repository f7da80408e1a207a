"""Prints the findings when the script has ended."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from tensortap import _store
from tensortap._arguments import Location
from tensortap._errors import NotFoundError, TensortapError, print_warnings
from tensortap._query.trial import Trial
from tensortap._run.settings import VARIABLE, Settings
from tensortap._text import note

_SECONDS_FOR_OTHER_RANKS = 10


def open_run(folder: Location) -> Trial | None:
    try:
        return Trial(folder)
    except NotFoundError:
        return None


def last_write(folder: Location) -> float | None:
    trial = open_run(folder)
    return trial._run.last_write_time() if trial and trial.workers() else None


def print_summary() -> None:
    if _store.launched_rank() != 0:
        return
    print_warnings()
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()  # In a log of both streams, the script's output comes first.
    try:
        settings = Settings.read()
        os.chdir(settings.working_folder)
        pairs = zip(settings.folders(), settings.earlier_writes, strict=True)
        written = [folder for folder, earlier in pairs if last_write(folder) != earlier]
        for folder in written:
            _print_findings(folder)
        if not written:
            note(
                "nothing was recorded. tensortap run waits for a torch.nn.Module whose parameters "
                "are in a torch.optim.Optimizer. For any other loop, call tensortap.attach."
            )
    except (TensortapError, OSError) as error:
        note(f"the run could not be checked: {error}")
    except KeyboardInterrupt:
        note("interrupted")


def _print_findings(folder: Location) -> None:
    trial, deadline = Trial(folder), time.monotonic() + _SECONDS_FOR_OTHER_RANKS
    while trial._run.state() == "live" and time.monotonic() < deadline:
        time.sleep(0.1)
    is_near = isinstance(folder, Path) and folder.is_relative_to(Path.cwd())
    name = os.path.relpath(folder) if is_near else str(folder)
    name = f"./{name}" if name.startswith("-") else name
    note(f"checking {name}")
    # A Python that is shutting down cannot start the threads that reading may need.
    environment = {key: value for key, value in os.environ.items() if key != VARIABLE}
    command = [sys.executable, "-m", "tensortap", "check", name]
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=2, env=environment, check=False)
    note(f"to look at the run: tensortap view {shlex.quote(name)}")
