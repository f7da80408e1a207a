"""The steps and names of a run as they were last seen, within a range of global steps."""

from __future__ import annotations

import bisect
import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import tensortap as tt
from tensortap._errors import NotFoundError, StorageError, WaitTimeoutError, warn
from tensortap.smdebug._checks import core_mode
from tensortap.smdebug._recording import END_MARKER, recordings_in
from tensortap.smdebug._values import TEXT_COLLECTION
from tensortap.smdebug.core.collection import BUILT_IN_PATTERNS, Collection
from tensortap.smdebug.core.modes import ModeKeys
from tensortap.smdebug.exceptions import IndexReaderException, MissingCollectionFiles, SMDebugError

POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 20


def _flush(folder: str) -> None:
    """A script may read a step of its own as soon as the next has begun."""
    for recording in recordings_in(folder):
        recording._recorder.flush()  # Its warnings are left to the training thread.


def _is_starting(folder: Path) -> bool:
    """Whether it holds no more than a hook puts there ahead of its first step."""
    early = {"claim.smd", "collections", "events", "index", "tensorboard"}
    return folder.is_dir() and all(
        name in early or name.endswith(".tensortap-lock") for name in os.listdir(folder)
    )


def _open(folder: str) -> tt.Trial:
    warn_at = time.monotonic() + _PATIENCE_SECONDS
    while True:
        _flush(folder)
        is_starting = _is_starting(Path(folder))
        try:
            return tt.create_trial(folder)
        except NotFoundError as error:
            if not is_starting or Path(folder, END_MARKER).exists():
                raise MissingCollectionFiles(str(error)) from None
        except StorageError as error:
            raise IndexReaderException(str(error)) from None
        if time.monotonic() > warn_at:
            warn(f"still waiting for a run to begin in {folder!r}. Check that path.")
            warn_at = float("inf")
        time.sleep(POLL_SECONDS)


def _listed_in(text: str) -> Iterator[Collection]:
    try:
        for name, listed in json.loads(text)["collections"].items():
            collection = Collection(name, listed.get("include_regex"), listed.get("tensor_names"))
            with contextlib.suppress(SMDebugError):  # Forks of smdebug have further reductions.
                collection = Collection.from_dict(listed | {"name": name})
            yield collection
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise IndexReaderException(f"the run's collections file is damaged: {error}") from None


class View:
    """Unlike tensortap's Trial, it changes only at `refresh`."""

    def __init__(self, folder: str, first: int, end: int | None) -> None:
        self.core = _open(folder)
        self._folder, self._first, self._end = folder, first, end
        self._state = "live"
        self._steps: dict[ModeKeys, list[int]] = {}
        self._complete = -1
        self.names: set[str] = set()
        self.refresh()

    def refresh(self) -> None:
        if self._state == "finished":  # A dead run may yet go on.
            return
        _flush(self._folder)
        state = self.core._run.state()
        steps = self.core.steps(tt.modes.GLOBAL)
        end = len(steps) if self._end is None else bisect.bisect_left(steps, self._end)
        steps = steps[bisect.bisect_left(steps, self._first) : end]
        self._steps = {ModeKeys.GLOBAL: steps}
        count = len(steps) if state != "live" else bisect.bisect(steps, False, key=self._is_awaited)
        self._complete = steps[count - 1] if count else -1
        names = set(self.core.tensor_names())
        if self._first > 0 or self._end is not None:
            names = {name for name in names if name in self.names or self._has_a_step(name)}
        self.names, self._state = names, state

    @property
    def has_ended(self) -> bool:
        return self._state != "live"

    def collections(self) -> Iterator[Collection]:
        """Only a run of smdebug's holds their patterns and settings."""
        if (files := self.core._run.smdebug_collections()) is not None:
            for text in files:
                yield from _listed_in(text)
            return
        for name, saved in self.core.collections().items():
            if name != TEXT_COLLECTION:
                names = [one for one in saved.tensor_names if not self.is_repeat(one)]
                yield Collection(name, BUILT_IN_PATTERNS.get(name), names)

    def steps(self, mode: ModeKeys) -> list[int]:
        """The saved ones, complete or not."""
        if mode not in self._steps:
            self._steps[mode] = self.within(self.core.steps(core_mode(mode)), mode)
        return self._steps[mode]

    def within(self, steps: list[int], mode: ModeKeys, complete: bool = False) -> list[int]:
        """Those of these rising steps that are in view."""
        seen = self._steps[ModeKeys.GLOBAL]
        last = self._complete if complete else seen[-1] if seen else -1

        def as_global(step: int) -> int:
            return self.core.global_step(core_mode(mode), step)

        start = bisect.bisect_left(steps, self._first, key=as_global)
        return steps[start : bisect.bisect_right(steps, last, key=as_global)]

    def has(self, step: int, mode: ModeKeys) -> bool:
        steps = self.steps(mode)
        at = bisect.bisect_left(steps, step)
        return at < len(steps) and steps[at] == step

    def is_complete(self, step: int, mode: ModeKeys) -> bool:
        """Whether every worker is past this step, which is a saved one."""
        return self.core.global_step(core_mode(mode), step) <= self._complete

    def is_repeat(self, name: str) -> bool:
        """The recorder numbers values that share a name and a step. smdebug has no such names."""
        first, mark, count = name.rpartition("#")
        return bool(mark) and count.isdigit() and first in self.names

    def _is_awaited(self, global_step: int) -> bool:
        try:
            with contextlib.suppress(NotFoundError):
                self.core.wait_for_steps([global_step], tt.modes.GLOBAL, timeout=0)
        except WaitTimeoutError:
            return True
        return False

    def _has_a_step(self, name: str) -> bool:
        return bool(self.within(self.core.tensor(name).steps(tt.modes.GLOBAL), ModeKeys.GLOBAL))
