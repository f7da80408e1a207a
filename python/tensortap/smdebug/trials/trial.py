"""smdebug's Trial, built on tensortap's reader."""

from __future__ import annotations

import itertools
import logging
import re
import time
from collections.abc import Iterable

from tensortap._arguments import PathLike
from tensortap.smdebug._checks import flat_texts, mode_to_read, run_location
from tensortap.smdebug._view import POLL_SECONDS, View
from tensortap.smdebug.core.collection import Collection, built_in_collections
from tensortap.smdebug.core.modes import ModeKeys
from tensortap.smdebug.core.tensor import StepState, Tensor
from tensortap.smdebug.exceptions import (
    NoMoreData,
    SMDebugValueError,
    StepUnavailable,
    TensorUnavailable,
)

__all__ = ["LocalTrial", "Trial"]

GLOBAL = ModeKeys.GLOBAL


def _matching(names: Iterable[str], regex: object) -> set[str]:
    try:
        patterns = [re.compile(pattern) for pattern in flat_texts("regex", regex)]
    except re.error as error:
        raise SMDebugValueError(f"bad regex {error.pattern!r}: {error}.") from None
    return {name for name in names if any(pattern.search(name) for pattern in patterns)}


class Trial:
    """A finished or a live run. `mode` defaults to GLOBAL, which numbers the steps of all modes.

    Args:
        name: A name for the trial.
        dirname: The run's folder.
        range_steps: A pair (start, end). Show only the global steps with start <= step < end.
        parallel, check, index_mode, cache: Accepted as in smdebug, and ignored.

    Example:
        >>> trial = Trial("a", "runs/a", range_steps=(0, 2))
        >>> trial.wait_for_steps([1])
        >>> trial.steps(), trial.workers(), trial.mode_step(1)
        ([0, 1], ['worker_0'], 1)
        >>> trial.tensor_names(regex="^fc.*weight")
        ['fc.weight']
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
        self.name, self.path, self.range_steps = name, run_location("dirname", dirname), range_steps
        self.logger = logging.getLogger("tensortap.smdebug")
        self._view = View(self.path, first or 0, end)
        self._collections: dict[str, Collection] = {}

    def __repr__(self) -> str:
        return f"<Trial {self.name!r} at {self.path!r}>"

    @property
    def dynamic_refresh(self) -> bool:
        """Whether each query first looks for new steps."""
        return self._view.auto_refresh

    @dynamic_refresh.setter
    def dynamic_refresh(self, on: bool) -> None:
        self._view.auto_refresh = on

    @property
    def loaded_all_steps(self) -> bool:
        """Whether the run has ended, or its job has died."""
        return self._view.current().has_ended

    def tensor_names(
        self,
        show_prefixed_tensors: bool = False,
        *,
        step: int | None = None,
        mode: ModeKeys = GLOBAL,
        regex: str | Iterable[str] | None = None,
        collection: str | Collection | None = None,
    ) -> list[str]:
        """Return the names of the saved tensors, sorted.

        Args:
            show_prefixed_tensors: Accepted as in smdebug, and ignored.
            step, mode: List only the tensors of this step and mode.
            regex: List only the names that match this pattern, or one of these patterns.
            collection: List only the members of this collection. It cannot be used with `regex`.
        """
        if regex is not None and collection is not None:
            raise SMDebugValueError("give either regex or collection, not both.")
        view = self._view.current()
        if step is not None and not view.has(step, mode):
            return []
        names = view.names.intersection(view.core.tensor_names(step=step, mode=mode_to_read(mode)))
        names = {name for name in names if not view.is_repeat(name)}
        if collection is not None:
            chosen = self.collection(getattr(collection, "name", str(collection)))
            names = names & chosen.tensor_names | _matching(names, chosen.include_regex)
        return sorted(names if regex is None else _matching(names, regex))

    def has_tensor(self, tname: str) -> bool:
        """Return whether the run has saved this tensor.

        Args:
            tname: The tensor's name.
        """
        return tname in self._view.names or tname in self._view.current().names

    def tensor(self, tname: str) -> Tensor:
        """Return the `Tensor` from which to read values, or raise TensorUnavailable.

        Args:
            tname: The tensor's name.
        """
        if not self.has_tensor(tname):
            raise TensorUnavailable(tname)
        return Tensor(tname, self)

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        """Return the steps at which anything was saved.

        Args:
            mode: The mode whose steps to list.
            show_incomplete_steps: Also list the steps that some worker has not ended yet.
        """
        view = self._view.current()
        return view.within(view.steps(mode), mode, complete=not show_incomplete_steps)

    def modes(self) -> list[ModeKeys]:
        """Return the modes in which anything was saved. GLOBAL is never listed."""
        view = self._view.current()
        return [mode for mode in ModeKeys if mode != GLOBAL and view.steps(mode)]

    def workers(self) -> list[str]:
        """Return the names of the workers, sorted."""
        return sorted(self._view.core.workers())

    def collections(self) -> dict[str, Collection]:
        """Return the collections by name. Later calls return the same objects, updated."""
        for seen in self._view.current().collections():
            self._collections.setdefault(seen.name, seen).tensor_names.update(seen.tensor_names)
        return built_in_collections() | self._collections

    def collection(self, coll_name: str) -> Collection:
        """Return a collection. An unknown one is created, so that you can give it patterns.

        Args:
            coll_name: The collection's name.
        """
        found = self.collections().get(coll_name) or Collection(coll_name)
        return self._collections.setdefault(coll_name, found)

    def mode_modestep(self, global_step: int) -> tuple[ModeKeys, int] | tuple[None, None]:
        """Return a step's mode and its number in that mode, or two Nones if it was not saved.

        Args:
            global_step: The step's number among the steps of all modes.
        """
        if not self._view.has_or_finds(global_step, GLOBAL):
            return None, None
        core = self._view.core
        return ModeKeys[core.mode(global_step).name], core.mode_step(global_step)

    def mode(self, global_step: int) -> ModeKeys | None:
        """Return a step's mode, or None if it was not saved.

        Args:
            global_step: The step's number among the steps of all modes.
        """
        return self.mode_modestep(global_step)[0]

    def mode_step(self, global_step: int) -> int | None:
        """Return a step's number within its own mode, or None if it was not saved.

        Args:
            global_step: The step's number among the steps of all modes.
        """
        return self.mode_modestep(global_step)[1]

    def global_step(self, mode: ModeKeys, mode_step: int) -> int | None:
        """Return a step's number among the steps of all modes, or None if it was not saved.

        Args:
            mode, mode_step: The step's mode, and its number within that mode.
        """
        if mode == GLOBAL:
            return mode_step
        if not self._view.has_or_finds(mode_step, mode):
            return None
        return self._view.core.global_step(mode_to_read(mode), mode_step)

    def has_passed_step(self, step: int, mode: ModeKeys = GLOBAL) -> StepState:
        """Return whether a step was saved, will never be saved, or has not ended yet.

        Args:
            step, mode: The step's number, and the mode in which it is counted.
        """
        return self._view.current().state_of(step, mode)

    def wait_for_steps(self, required_steps: Iterable[int], mode: ModeKeys = GLOBAL) -> None:
        """Wait for steps. Raises StepUnavailable for an unsaved one, and NoMoreData past the end.

        Args:
            required_steps, mode: The steps' numbers, and the mode in which they are counted.
        """
        for step in required_steps:
            for attempt in itertools.count():
                if (state := self._view.state_of(step, mode)) != StepState.NOT_YET_AVAILABLE:
                    break
                time.sleep(POLL_SECONDS if attempt else 0)
                self._view.refresh()
            if state == StepState.UNAVAILABLE:
                last = next(reversed(self._view.steps(mode)), -1)
                raise StepUnavailable(step, mode) if step < last else NoMoreData(step, mode, last)


LocalTrial = Trial
