"""What a rule remembers of many tensors while it goes through a run, some steps at a time.

A rule never sees a whole run. So its memory does not grow with the number of steps, and `check
--follow` gives it only the new ones.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensortap._modes import modes
from tensortap._query.table import Flags, Integers, Numbers, Table
from tensortap._query.tensor import Tensor
from tensortap.rules._base import Subject, has_lasted


class Window:
    """The rows of a table that one rule checks."""

    def __init__(
        self, table: Table, nonfinite: Flags, finite: Flags, rows: NDArray[np.intp] | slice
    ) -> None:
        self.table, self.steps, self._rows = table, table._steps, rows
        self.nonfinite, self._finite = nonfinite[rows], finite[rows]
        self._arrays: dict[str, Numbers] = {}

    @classmethod
    def of(cls, table: Table, nonfinite: Flags) -> Window:
        finite = (table["_is_raw"] >= 0) & ~nonfinite & (table["numel"] != 0)
        return cls(table, nonfinite, finite, slice(None))

    def only(self, rows: NDArray[np.intp]) -> Window:
        """Choose some rows of a window that has all those of its table."""
        is_range = rows[-1] - rows[0] + 1 == len(rows)  # Then nothing is copied.
        chosen = slice(rows[0], rows[-1] + 1) if is_range else rows
        return Window(self.table, self.nonfinite, self._finite, chosen)

    @property
    def names(self) -> list[str]:
        return [self.table.names[row] for row in np.arange(len(self.table.names))[self._rows]]

    def __getitem__(self, name: str) -> Numbers:
        if name not in self._arrays:
            self._arrays[name] = self.table._load([name])[name][self._rows]
        return self._arrays[name]

    def __setitem__(self, name: str, array: Numbers) -> None:
        self._arrays[name] = array

    def has(self, *names: str) -> Flags:
        """Return whether each tensor has all these reductions."""
        saved = self.table._load(names)._saved
        has_all: Flags = np.all([saved[name] for name in names], axis=0)
        return has_all[self._rows]

    def lacks(self, array: Numbers) -> bool:
        """Return whether the array is NaN at any value that was saved and is finite."""
        return bool((np.isnan(array) & self._finite).any())

    def usable(self, *names: str) -> Flags:
        """Flag the values that have these reductions, and no NaN or overflow to distort them."""
        usable = self._finite
        for name in names:
            usable = usable & np.isfinite(self[name])
        return usable


def last_true(flags: Flags) -> NDArray[np.intp]:
    """Return the position of each row's last True, or -1."""
    last = np.full(len(flags), flags.shape[1] - 1)
    if len(rows := np.flatnonzero(~flags[:, -1])):
        some = flags[rows]
        last[rows] = np.where(some.any(axis=1), last[rows] - some[:, ::-1].argmax(axis=1), -1)
    return last


@dataclass
class Streak:
    """For each tensor, the latest usable steps in a row that show a fault."""

    start: Integers
    length: Integers


class History:
    """What one rule knows of some tensors of one worker and mode. Each array has their order."""

    def __init__(self, tensors: list[Tensor], mode: modes, worker: str) -> None:
        self.tensors, self.mode, self.worker = tensors, mode, worker
        size = len(tensors)
        self.count = np.zeros(size, np.int64)
        """How many steps were usable."""
        self.first_step, self.last_step = np.full(size, -1), np.full(size, -1)
        self._flags: dict[object, Flags] = {}
        self.numbers: dict[str, Numbers] = defaultdict(lambda: np.full(size, np.nan))
        self.streaks: dict[str, Streak] = defaultdict(
            lambda: Streak(np.full(size, -1), np.zeros(size, np.int64))
        )

    def subject(self, row: int) -> Subject:
        return Subject(self.tensors[row], self.mode, self.worker)

    def flags(self, test: Callable[[Tensor], bool]) -> Flags:
        """Return a column that says which tensors pass the test. Each test is run only once."""
        if test.__code__ not in self._flags:
            self._flags[test.__code__] = np.array([[test(tensor)] for tensor in self.tensors])
        return self._flags[test.__code__]

    def add(self, window: Window, usable: Flags, **latest: Numbers) -> None:
        """Count the usable steps, and keep each array's number at the last of them in `numbers`."""
        self.count += usable.shape[1] if usable.all() else np.count_nonzero(usable, axis=1)
        last = last_true(usable)
        rows = np.flatnonzero(last >= 0)
        self.last_step[rows] = window.steps[last[rows]]
        if len(new := rows[self.first_step[rows] < 0]):
            self.first_step[new] = window.steps[usable[new].argmax(axis=1)]
        for name, array in latest.items():
            self.numbers[name][rows] = array[rows, last[rows]]

    def add_streak(self, name: str, window: Window, usable: Flags, bad: Flags) -> None:
        streak, last_good = self.streaks[name], last_true(usable & ~bad)
        streak.length[last_good >= 0] = 0
        if not len(rows := np.flatnonzero(last_good < usable.shape[1] - 1)):
            return
        later = usable[rows] & (np.arange(usable.shape[1]) > last_good[rows, None])
        starts = np.where(
            streak.length[rows] > 0, streak.start[rows], window.steps[later.argmax(1)]
        )
        streak.start[rows] = starts
        streak.length[rows] += np.count_nonzero(later, axis=1)

    def add_first(self, name: str, window: Window, flags: Flags, **arrays: Numbers) -> None:
        """Keep the first step that is flagged as `numbers[name]`, and each array's number there."""
        rows = np.flatnonzero(np.isnan(self.numbers[name]) & flags.any(axis=1))
        if len(rows):
            first = flags[rows].argmax(axis=1)
            self.numbers[name][rows] = window.steps[first]
            for key, array in arrays.items():
                self.numbers[key][rows] = array[rows, first]

    def has_lasted(self, name: str, patience: int) -> Flags:
        lasted: Flags = has_lasted(self.streaks[name].length, self.count, patience)
        return lasted

    def since(self, name: str, row: int) -> int:
        return int(self.streaks[name].start[row])

    def was_once_good(self, name: str, row: int) -> bool:
        return bool(self.streaks[name].length[row] < self.count[row])
