"""smdebug's Trial, over tensortap's reader."""

from __future__ import annotations

import bisect
import itertools
import logging
import re
import time
from collections.abc import Iterable

from tensortap._arguments import PathLike
from tensortap.smdebug._checks import core_mode, flat_texts, local_path
from tensortap.smdebug.core.collection import Collection, built_in_collections
from tensortap.smdebug.core.modes import ModeKeys
from tensortap.smdebug.core.tensor import StepState, Tensor
from tensortap.smdebug.exceptions import (
    NoMoreData,
    SMDebugValueError,
    StepUnavailable,
    TensorUnavailable,
)
from tensortap.smdebug.trials._view import POLL_SECONDS, View

__all__ = ["LocalTrial", "Trial"]

GLOBAL = ModeKeys.GLOBAL


def _matching(names: Iterable[str], regex: object) -> set[str]:
    try:
        patterns = [re.compile(pattern) for pattern in flat_texts("regex", regex)]
    except re.error as error:
        raise SMDebugValueError(f"bad regex {error.pattern!r}: {error}.") from None
    return {name for name in names if any(pattern.search(name) for pattern in patterns)}


class Trial:
    """A finished or a live run. `mode` defaults to GLOBAL: all steps, by their global number.

    `range_steps` is a half-open pair of global steps. The arguments after it have no effect.
    """

    def __init__(
        self,
        name: str,
        dirname: PathLike,
        range_steps: tuple[int | None, int | None] | None = None,
        parallel: bool = True,
        check: bool = False,
        index_mode: bool = True,
        cache: bool = False,
    ) -> None:
        first, end = range_steps or (None, None)
        if (first or 0) < 0 or (end is not None and end <= (first or -1)):
            raise SMDebugValueError(f"range_steps must rise from 0 or more, unlike {range_steps}.")
        self.name, self.path, self.range_steps = name, local_path("dirname", dirname), range_steps
        self.dynamic_refresh = True
        self.logger = logging.getLogger("tensortap.smdebug")
        self._view = View(self.path, first or 0, end)
        self._collections: dict[str, Collection] = {}

    def __repr__(self) -> str:
        return f"<Trial {self.name!r} at {self.path!r}>"

    @property
    def loaded_all_steps(self) -> bool:
        """Whether the run has ended, or its job has died."""
        return self._seen().has_ended

    def tensor_names(
        self,
        show_prefixed_tensors: bool = False,
        *,
        step: int | None = None,
        mode: ModeKeys = GLOBAL,
        regex: str | Iterable[str] | None = None,
        collection: str | Collection | None = None,
    ) -> list[str]:
        """Sorted. `regex` and `collection` exclude each other."""
        if regex is not None and collection is not None:
            raise SMDebugValueError("give either regex or collection, not both.")
        view = self._seen()
        if step is not None and not view.has(step, mode):
            return []
        names = view.names.intersection(view.core.tensor_names(step=step, mode=core_mode(mode)))
        names = {name for name in names if not view.is_repeat(name)}
        if collection is not None:
            chosen = self.collection(getattr(collection, "name", str(collection)))
            names = names & chosen.tensor_names | _matching(names, chosen.include_regex)
        return sorted(names if regex is None else _matching(names, regex))

    def has_tensor(self, tname: str) -> bool:
        return tname in self._view.names or tname in self._seen().names

    def tensor(self, tname: str) -> Tensor:
        if not self.has_tensor(tname):
            raise TensorUnavailable(tname)
        return Tensor(tname, self)

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        """The steps at which something was saved, once every worker is past them."""
        view = self._seen()
        return view.within(view.steps(mode), mode, complete=not show_incomplete_steps)

    def modes(self) -> list[ModeKeys]:
        """Those that have a saved step, but for GLOBAL."""
        view = self._seen()
        return [mode for mode in ModeKeys if mode != GLOBAL and view.steps(mode)]

    def workers(self) -> list[str]:
        return sorted(self._view.core.workers())

    def collections(self) -> dict[str, Collection]:
        """Once given out, a collection stays the same object, and only gains names."""
        for seen in self._seen().collections():
            self._collections.setdefault(seen.name, seen).tensor_names.update(seen.tensor_names)
        return built_in_collections() | self._collections

    def collection(self, coll_name: str) -> Collection:
        """It is created if it is new, and can then be given patterns to look for."""
        found = self.collections().get(coll_name) or Collection(coll_name)
        return self._collections.setdefault(coll_name, found)

    def mode_modestep(self, global_step: int) -> tuple[ModeKeys, int] | tuple[None, None]:
        if not self._has(global_step, GLOBAL):
            return None, None
        core = self._view.core
        return ModeKeys[core.mode(global_step).name], core.mode_step(global_step)

    def mode(self, global_step: int) -> ModeKeys | None:
        return self.mode_modestep(global_step)[0]

    def mode_step(self, global_step: int) -> int | None:
        return self.mode_modestep(global_step)[1]

    def global_step(self, mode: ModeKeys, mode_step: int) -> int | None:
        if mode == GLOBAL:
            return mode_step
        if not self._has(mode_step, mode):
            return None
        return self._view.core.global_step(core_mode(mode), mode_step)

    def has_passed_step(self, step: int, mode: ModeKeys = GLOBAL) -> StepState:
        self._seen()
        return self._state_of(step, mode)

    def wait_for_steps(self, required_steps: Iterable[int], mode: ModeKeys = GLOBAL) -> None:
        """Raises StepUnavailable for a step that was skipped, and NoMoreData past the end."""
        for step in required_steps:
            for attempt in itertools.count():
                if (state := self._state_of(step, mode)) != StepState.NOT_YET_AVAILABLE:
                    break
                time.sleep(POLL_SECONDS if attempt else 0)
                self._view.refresh()
            if state == StepState.UNAVAILABLE:
                last = next(reversed(self._view.steps(mode)), -1)
                raise StepUnavailable(step, mode) if step < last else NoMoreData(step, mode, last)

    def _seen(self) -> View:
        if self.dynamic_refresh:
            self._view.refresh()
        return self._view

    def _has(self, step: int, mode: ModeKeys) -> bool:
        return self._view.has(step, mode) or self._seen().has(step, mode)

    def _state_of(self, step: int, mode: ModeKeys) -> StepState:
        steps = self._view.steps(mode)
        at = bisect.bisect_left(steps, step)
        if at < len(steps) and self._view.is_complete(steps[at], mode):
            return StepState.AVAILABLE if steps[at] == step else StepState.UNAVAILABLE
        return StepState.UNAVAILABLE if self._view.has_ended else StepState.NOT_YET_AVAILABLE


LocalTrial = Trial
