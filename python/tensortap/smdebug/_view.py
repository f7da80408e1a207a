"""A snapshot of a run's steps and names, which smdebug's Trial and its Tensors share."""

from __future__ import annotations

import bisect
import contextlib
import enum
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import tensortap as tt
from tensortap._errors import NotFoundError, StorageError, WaitTimeoutError, warn
from tensortap.smdebug._checks import mode_to_read
from tensortap.smdebug._recording import END_MARKER, recordings_in
from tensortap.smdebug._values import TEXT_COLLECTION
from tensortap.smdebug.core.collection import BUILT_IN_PATTERNS, Collection
from tensortap.smdebug.core.modes import ModeKeys
from tensortap.smdebug.exceptions import IndexReaderException, MissingCollectionFiles, SMDebugError

POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 20


class StepState(enum.Enum):
    """Whether a step was saved, will never be saved, or has not ended yet.

    Example:
        >>> smd.create_trial("runs/a").has_passed_step(2) == StepState.AVAILABLE
        True
    """

    UNAVAILABLE = 0
    AVAILABLE = 1
    NOT_YET_AVAILABLE = 2


def _flush(folder: str) -> None:
    """Flush this process's hooks, since a script may read a step as soon as the next has begun."""
    for recording in recordings_in(folder):
        recording._recorder.flush(True)  # The training thread issues any warnings later.


def _is_starting(folder: Path) -> bool:
    """Return whether a local folder holds only what a hook writes before its first step."""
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
    """The global steps from `first` up to `end`, and their tensors, as of the last `refresh`."""

    def __init__(self, folder: str, first: int, end: int | None) -> None:
        self.core = _open(folder)
        self._folder, self._first, self._end = folder, first, end
        self._state = "live"
        self._steps: dict[ModeKeys, list[int]] = {}
        self._complete = -1  # The last saved global step that every worker has ended.
        self.names: set[str] = set()
        self.auto_refresh = True
        self.refresh()

    def refresh(self) -> None:
        if self._state == "finished":  # A dead run may still be resumed.
            return
        _flush(self._folder)
        state = self.core._run.state()
        steps = self.core.steps(tt.modes.GLOBAL)
        end = len(steps) if self._end is None else bisect.bisect_left(steps, self._end)
        steps = steps[bisect.bisect_left(steps, self._first) : end]
        self._steps = {ModeKeys.GLOBAL: steps}
        count = (
            len(steps) if state != "live" else bisect.bisect(steps, False, key=self._is_incomplete)
        )
        self._complete = steps[count - 1] if count else -1
        names = set(self.core.tensor_names())
        if self._first > 0 or self._end is not None:
            names = {name for name in names if name in self.names or self._has_a_step(name)}
        self.names, self._state = names, state

    def current(self) -> View:
        """Refresh, unless `no_refresh` has turned that off, and return this view."""
        if self.auto_refresh:
            self.refresh()
        return self

    @property
    def has_ended(self) -> bool:
        return self._state != "live"

    def collections(self) -> Iterator[Collection]:
        """Yield the collections. Only a run that smdebug wrote has their patterns and settings."""
        if (files := self.core._run.smdebug_collections()) is not None:
            for text in files:
                yield from _listed_in(text)
            return
        for name, saved in self.core.collections().items():
            if name != TEXT_COLLECTION:
                names = [one for one in saved.tensor_names if not self.is_repeat(one)]
                yield Collection(name, BUILT_IN_PATTERNS.get(name), names)

    def steps(self, mode: ModeKeys) -> list[int]:
        """Return the saved steps, including those that some worker has not ended yet."""
        if mode not in self._steps:
            self._steps[mode] = self.within(self.core.steps(mode_to_read(mode)), mode)
        return self._steps[mode]

    def within(self, steps: list[int], mode: ModeKeys, complete: bool = False) -> list[int]:
        """Return those of the sorted `steps` that lie in this view.

        With `complete`, leave out the steps that some worker has not ended yet.
        """
        seen = self._steps[ModeKeys.GLOBAL]
        last = self._complete if complete else seen[-1] if seen else -1

        def as_global(step: int) -> int:
            return self.core.global_step(mode_to_read(mode), step)

        start = bisect.bisect_left(steps, self._first, key=as_global)
        return steps[start : bisect.bisect_right(steps, last, key=as_global)]

    def has(self, step: int, mode: ModeKeys) -> bool:
        steps = self.steps(mode)
        at = bisect.bisect_left(steps, step)
        return at < len(steps) and steps[at] == step

    def has_or_finds(self, step: int, mode: ModeKeys) -> bool:
        """Like `has`, but look for new steps before answering no."""
        return self.has(step, mode) or self.current().has(step, mode)

    def state_of(self, step: int, mode: ModeKeys) -> StepState:
        steps = self.steps(mode)
        at = bisect.bisect_left(steps, step)
        if (
            at < len(steps)
            and self.core.global_step(mode_to_read(mode), steps[at]) <= self._complete
        ):
            return StepState.AVAILABLE if steps[at] == step else StepState.UNAVAILABLE
        return StepState.UNAVAILABLE if self.has_ended else StepState.NOT_YET_AVAILABLE

    def is_repeat(self, name: str) -> bool:
        """Return whether the name, like "loss#1", is that of a second value within one step."""
        first, mark, count = name.rpartition("#")
        return bool(mark) and count.isdigit() and first in self.names

    def _is_incomplete(self, global_step: int) -> bool:
        try:
            with contextlib.suppress(NotFoundError):
                self.core.wait_for_steps([global_step], tt.modes.GLOBAL, timeout=0)
        except WaitTimeoutError:
            return True
        return False

    def _has_a_step(self, name: str) -> bool:
        return bool(self.within(self.core.tensor(name).steps(tt.modes.GLOBAL), ModeKeys.GLOBAL))
