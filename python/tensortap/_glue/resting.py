"""Lifts hooks on the steps that need none, since any hook sends torch down a slower path."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from tensortap._glue.module_hook import Entry

_all: weakref.WeakSet[Rest] = weakref.WeakSet()


class Rest:
    def __init__(self, list_entries: Callable[[], list[Entry]]) -> None:
        self._list_entries = list_entries
        self._entries: list[Entry] | None = None
        self._is_resting = False
        self._may_rest = True
        _all.add(self)

    def set(self, resting: bool) -> None:
        resting &= self._may_rest
        if resting:
            _listen_for_compiles()
        if resting == self._is_resting:
            return
        self._is_resting = resting
        if self._entries is None:
            self._entries = self._list_entries()
        for table, key, function in self._entries:
            if resting:
                table.pop(key, None)
            else:
                table[key] = function
                if len(table) > 1:
                    table.move_to_end(key, last=False)

    def forget(self) -> None:
        """Call this before the hooks change."""
        self.set(False)
        self._entries = None

    def end(self) -> None:
        self.set(False)
        self._may_rest = False


def _end_all(_event: object) -> None:
    """A graph that was traced without our hooks would never report."""
    for rest in _all:
        rest.end()


def _listen_for_compiles() -> None:
    from torch._dynamo.callback import callback_handler

    if _end_all not in callback_handler.start_callbacks:  # torch.compiler.reset() drops it.
        callback_handler.register_start_callback(_end_all)
