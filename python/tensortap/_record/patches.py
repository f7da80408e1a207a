"""Replaces methods of objects whose libraries offer no hook."""

import weakref
from collections.abc import Callable
from typing import Any


class Patches:
    """Replaces methods on single objects, until `undo` is called. It keeps no object alive."""

    def __init__(self) -> None:
        self._replaced: list[tuple[weakref.ref[object], str, object]] = []

    def replace(self, target: object, name: str, method: Callable[..., Any]) -> None:
        # This bypasses `__setattr__`, which the frameworks use to track what a layer holds.
        self._replaced.append((weakref.ref(target), name, vars(target).get(name)))
        vars(target)[name] = method

    def undo(self) -> None:
        while self._replaced:
            weak, name, own = self._replaced.pop()
            if (target := weak()) is None:
                continue
            if own is None:
                vars(target).pop(name, None)
            else:
                vars(target)[name] = own
