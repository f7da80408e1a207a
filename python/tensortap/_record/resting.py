"""Lifts hooks on the steps that need none, since any hook sends torch down a slower path."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from tensortap._record.module_hook import Entry

_all: weakref.WeakSet[Rest] = weakref.WeakSet()
ListEntries = Callable[[], list[Entry]]


class Rest:
    def __init__(self) -> None:
        self._entries: dict[ListEntries, list[Entry]] = {}
        self._lifted: ListEntries | None = None
        self._may_rest = True
        _all.add(self)

    def lift(self, which: ListEntries | None) -> None:
        """Lift the hooks that `which` lists, and put all others back."""
        which = which if self._may_rest else None
        if which is not None:
            _listen_for_compiles()
        if which == self._lifted:
            return
        for table, key, function in self._entries[self._lifted] if self._lifted else ():
            table[key] = function
            if len(table) > 1:
                table.move_to_end(key, last=False)
        self._lifted = which
        if which is None:
            return
        if which not in self._entries:
            self._entries[which] = which()
        for table, key, _function in self._entries[which]:
            table.pop(key, None)

    def forget(self) -> None:
        """Call this before the hooks change."""
        self.lift(None)
        self._entries.clear()

    def end(self) -> None:
        self.lift(None)
        self._may_rest = False


def _end_all(_event: object) -> None:
    """A graph that was traced without our hooks would never report."""
    for rest in _all:
        rest.end()


@functools.cache
def _callback_handler() -> Any:
    """An import statement at each step would cost as much as several hooks."""
    from torch._dynamo.callback import callback_handler

    return callback_handler


def _listen_for_compiles() -> None:
    handler = _callback_handler()
    if _end_all not in handler.start_callbacks:  # torch.compiler.reset() drops it.
        handler.register_start_callback(_end_all)
