"""smdebug's Tensor, built on tensortap's reader."""

from __future__ import annotations

import bisect
import itertools
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import tensortap as tt
from tensortap._errors import NotFoundError
from tensortap.smdebug._checks import mode_to_read, translated
from tensortap.smdebug._values import TEXT_COLLECTION, to_text
from tensortap.smdebug._view import StepState, View
from tensortap.smdebug.core.modes import ModeKeys
from tensortap.smdebug.core.reduction_config import ALLOWED_NORMS, ALLOWED_REDUCTIONS
from tensortap.smdebug.exceptions import (
    InvalidWorker,
    ShapeUnavailableForStep,
    SMDebugValueError,
    StepNotYetAvailable,
    StepUnavailable,
    TensorUnavailableForStep,
)

__all__ = ["StepState", "Tensor"]

GLOBAL = ModeKeys.GLOBAL
_OPS = [*ALLOWED_REDUCTIONS, *ALLOWED_NORMS]


class _Trial(Protocol):
    """The part of a Trial that its tensors use."""

    _view: View


class _Record:
    """What one worker saved of a tensor at one step."""

    def __init__(self, tensor: tt.Tensor, step: int, mode: tt.modes, worker: str) -> None:
        self._tensor, self._step, self._scope = tensor, step, (mode, worker)
        with translated():
            shape, self._dtype, self.is_raw, names = tensor._describe(step, mode, worker)
        self._is_text = TEXT_COLLECTION in tensor._collections and self._dtype == "uint8"
        self.shape = shape[:-1] if shape and self._is_text else shape
        pairs = [(name.removeprefix("abs_"), name.startswith("abs_")) for name in names]
        self.stored = [(op, absolute) for op, absolute in pairs if op in _OPS]

    def value(self) -> NDArray[Any]:
        with translated():
            value = self._tensor.value(self._step, *self._scope)
        return to_text(value) if self._is_text else value

    def reduction(self, op: str, absolute: bool) -> NDArray[Any]:
        """tensortap's reductions leave out NaN and Inf, but smdebug's rules expect them."""
        number = self._number(f"abs_{op}" if absolute else op)
        if self._count("isnan"):
            number = np.nan
        elif self._count("isinf"):
            number = self._with_infinity(op, absolute, number)
        with np.errstate(over="ignore"):
            array = np.array(number, dtype=np.float32 if self._dtype == "float32" else np.float64)
        # smdebug reads a saved reduction as a 0-d array, and computes any other as a NumPy scalar.
        return array if (op, absolute) in self.stored else array[()]

    def _with_infinity(self, op: str, absolute: bool, of_finite: float) -> float:
        if op in ALLOWED_NORMS or (absolute and op in ("max", "mean", "sum")):
            return np.inf
        if absolute and op == "min":
            return np.inf if np.isnan(of_finite) else of_finite
        if op in ("std", "variance") or not self.is_raw:  # The signs of the Infs are unknown.
            return np.nan
        with np.errstate(all="ignore"):
            return float(getattr(np, op)(abs(self.value()) if absolute else self.value()))

    def _number(self, name: str) -> float:
        return self._tensor.reduction_value(self._step, name, *self._scope)

    def _count(self, name: str) -> float:
        try:
            return self._number(name)
        except NotFoundError:  # smdebug saved no counts, and its reductions include NaN and Inf.
            return 0


class Tensor:
    """One tensor over all its saved steps. Get it from `Trial.tensor`.

    Args:
        name: The tensor's name.
        trial: The trial that holds it.

    Example:
        >>> weight = smd.create_trial("runs/a").tensor("fc.weight")
        >>> weight.steps(), weight.prev_steps(1), weight.workers(0), weight.shape(0)
        ([0, 1, 2], [0, 1], ['worker_0'], (2, 4))
        >>> largest, all_saved = weight.reduction_value(0, "max"), weight.reduction_values(0)
        >>> loss = weight.trial.tensor("loss")
        >>> first, by_step = loss.value(0), loss.values()
    """

    def __init__(self, name: str, trial: _Trial) -> None:
        self.name, self.trial = name, trial
        self._core = trial._view.core.tensor(name)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r}>"

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        """Return the steps at which the tensor was saved.

        Args:
            mode, show_incomplete_steps: As for `Trial.steps`.
        """
        view = self.trial._view.current()
        return view.within(self._core.steps(mode_to_read(mode)), mode, not show_incomplete_steps)

    def prev_steps(self, step: int, n: int | None = None, mode: ModeKeys = GLOBAL) -> list[int]:
        """Return the last saved steps up to and including `step`.

        Args:
            step, mode: The latest step to return, and the mode in which it is counted.
            n: How many steps to return. By default, all of them.
        """
        steps = self.steps(mode)
        return steps[: bisect.bisect_right(steps, step)][-(n or 0) :]

    def workers(self, step_num: int, mode: ModeKeys = GLOBAL) -> list[str]:
        """Return the workers that saved the tensor at a step.

        Args:
            step_num, mode: As for `value`.
        """
        if not (workers := self._workers(step_num, mode)):
            raise TensorUnavailableForStep(self.name, step_num, mode)
        return workers

    def value(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> NDArray[Any]:
        """Return the raw value as a NumPy array.

        Args:
            step_num: The number of a saved step.
            mode: The mode in which the step is counted.
            worker: The worker whose record to read. By default, the first in sorted order.
        """
        record = self._record(step_num, mode, worker)
        if not record.is_raw:
            raise TensorUnavailableForStep(self.name, step_num, mode, bool(record.stored))
        return record.value()

    def values(self, mode: ModeKeys = GLOBAL, worker: str | None = None) -> dict[int, NDArray[Any]]:
        """Return a dict from each saved step to its raw value.

        Args:
            mode, worker: As for `value`.
        """
        return {step: self.value(step, mode, worker) for step in self.steps(mode)}

    def shape(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> tuple[int, ...]:
        """Return the tensor's shape at a step.

        Args:
            step_num, mode, worker: As for `value`.
        """
        if (shape := self._record(step_num, mode, worker).shape) is None:
            raise ShapeUnavailableForStep(self.name, step_num, mode)
        return shape

    def reduction_value(
        self,
        step_num: int,
        reduction_name: str,
        mode: ModeKeys = GLOBAL,
        worker: str | None = None,
        abs: bool = False,
    ) -> NDArray[Any]:
        """Return one reduction. If it was not saved, it is computed from the raw value.

        Args:
            step_num, mode, worker: As for `value`.
            reduction_name: One of ALLOWED_REDUCTIONS and ALLOWED_NORMS.
            abs: Reduce the absolute values.
        """
        if reduction_name not in _OPS:
            raise SMDebugValueError(f"{reduction_name!r} is no reduction. Use {', '.join(_OPS)}.")
        record = self._record(step_num, mode, worker)
        try:
            return record.reduction(reduction_name, abs)
        except NotFoundError:
            raise TensorUnavailableForStep(self.name, step_num, mode, bool(record.stored)) from None

    def reduction_values(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> dict[tuple[str, bool], NDArray[Any]]:
        """Return the saved reductions. Each key is a pair of `reduction_name` and `abs`.

        Args:
            step_num, mode, worker: As for `value`.
        """
        record = self._record(step_num, mode, worker)
        return {key: record.reduction(*key) for key in record.stored}

    def _workers(self, step: int, mode: ModeKeys) -> list[str]:
        in_view = self.trial._view.has_or_finds(step, mode)
        return sorted(self._core.workers(step, mode_to_read(mode))) if in_view else []

    def _record(self, step: int, mode: ModeKeys, worker: str | None) -> _Record:
        if not (workers := self._workers(step, mode)):
            state = self.trial._view.current().state_of(step, mode)
            # The step may have been written since the first try.
            if not (workers := self._workers(step, mode)):
                if state == StepState.AVAILABLE:
                    raise TensorUnavailableForStep(self.name, step, mode)
                is_coming = state == StepState.NOT_YET_AVAILABLE
                raise (StepNotYetAvailable if is_coming else StepUnavailable)(step, mode)
        if worker and worker not in workers:
            raise InvalidWorker(worker)
        worker, view, latest = worker or workers[0], self.trial._view, self._core
        # If several values were saved under one name in a step, smdebug returns the last.
        for name in (f"{self.name}#{count}" for count in itertools.count(1)):
            repeat = view.core.tensor(name) if name in view.names else None
            if repeat is None or worker not in repeat.workers(step, mode_to_read(mode)):
                break
            latest = repeat
        return _Record(latest, step, mode_to_read(mode), worker)
