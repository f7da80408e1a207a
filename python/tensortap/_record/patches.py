"""Replaces methods of objects whose libraries offer no hook."""

import weakref
from collections.abc import Callable
from typing import Any


class Patches:
    """Replaces methods on single objects, until `undo` is called."""

    def __init__(self) -> None:
        # Each has the object, the method's name, our method, and the object's own if it had one.
        self._replaced: list[tuple[weakref.ref[object], str, weakref.ref[object], object]] = []

    def replace(self, target: object, name: str, method: Callable[..., Any]) -> None:
        # This bypasses `__setattr__`, which the frameworks use to track what a layer holds.
        own = vars(target).get(name)
        self._replaced.append((weakref.ref(target), name, weakref.ref(method), own))
        vars(target)[name] = method

    def undo(self) -> None:
        """Restore the methods, except those that the program has replaced since."""
        while self._replaced:
            weak, name, ours, own = self._replaced.pop()
            if (target := weak()) is None or vars(target).get(name) is not ours():
                continue
            if own is None:
                vars(target).pop(name, None)
            else:
                vars(target)[name] = own
