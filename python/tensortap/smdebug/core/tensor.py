"""smdebug's Tensor, over tensortap's reader."""

from __future__ import annotations

import bisect
import enum
import itertools
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import tensortap as tt
from tensortap._errors import NotFoundError
from tensortap.smdebug._checks import core_mode, translated
from tensortap.smdebug._values import TEXT_COLLECTION, to_text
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

if TYPE_CHECKING:
    from tensortap.smdebug.trials.trial import Trial

__all__ = ["StepState", "Tensor"]

GLOBAL = ModeKeys.GLOBAL
_OPS = [*ALLOWED_REDUCTIONS, *ALLOWED_NORMS]


class StepState(enum.Enum):
    UNAVAILABLE = 0
    AVAILABLE = 1
    NOT_YET_AVAILABLE = 2


class _Record:
    """One worker's value of one step."""

    def __init__(self, tensor: tt.Tensor, step: int, mode: tt.modes, worker: str) -> None:
        self._tensor, self._step, self._scope = tensor, step, (mode, worker)
        with translated():
            self.is_raw = tensor._is_raw(step, mode, worker)

    def value(self) -> NDArray[Any]:
        with translated():
            value = self._tensor.value(self._step, *self._scope)
        return to_text(value) if self._is_text() else value

    def shape(self) -> tuple[int, ...] | None:
        shape = self._tensor._known_shape(self._step, *self._scope)
        return shape and shape[:-1] if self._is_text() else shape

    def stored(self) -> list[tuple[str, bool]]:
        names = self._tensor._stored_reductions(self._step, *self._scope)
        pairs = [(name.removeprefix("abs_"), name.startswith("abs_")) for name in names]
        return [(op, absolute) for op, absolute in pairs if op in _OPS]

    def reduction(self, op: str, absolute: bool) -> NDArray[Any]:
        """tensortap describes the finite elements, but rules count on NaN and Inf to show."""
        number = self._number(f"abs_{op}" if absolute else op)
        if self._count("isnan"):
            number = np.nan
        elif self._count("isinf"):
            number = self._with_infinity(op, absolute, number)
        is_single = self._tensor.dtype(self._step, *self._scope) == "float32"
        with np.errstate(over="ignore"):
            return np.array(number, dtype=np.float32 if is_single else np.float64)

    def _with_infinity(self, op: str, absolute: bool, of_finite: float) -> float:
        if op in ALLOWED_NORMS or (absolute and op in ("max", "mean", "sum")):
            return np.inf
        if absolute and op == "min":
            return np.inf if np.isnan(of_finite) else of_finite
        if op in ("std", "variance") or not self.is_raw:  # Only the raw value has their signs.
            return np.nan
        with np.errstate(all="ignore"):
            return float(getattr(np, op)(abs(self.value()) if absolute else self.value()))

    def _is_text(self) -> bool:
        is_marked = TEXT_COLLECTION in self._tensor._collections
        return is_marked and self._tensor.dtype(self._step, *self._scope) == "uint8"

    def _number(self, name: str) -> float:
        return self._tensor.reduction_value(self._step, name, *self._scope)

    def _count(self, name: str) -> float:
        try:
            return self._number(name)
        except NotFoundError:  # smdebug's own reductions left nothing out.
            return 0


class Tensor:
    """One tensor over its steps. `worker` defaults to the first in sorted order."""

    def __init__(self, name: str, trial: Trial) -> None:
        self.name, self.trial = name, trial
        self._core = trial._view.core.tensor(name)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r}>"

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        view = self.trial._seen()
        return view.within(self._core.steps(core_mode(mode)), mode, not show_incomplete_steps)

    def prev_steps(self, step: int, n: int | None = None, mode: ModeKeys = GLOBAL) -> list[int]:
        """Its last `n` steps, or all, up to and including `step`."""
        steps = self.steps(mode)
        return steps[: bisect.bisect_right(steps, step)][-(n or 0) :]

    def workers(self, step_num: int, mode: ModeKeys = GLOBAL) -> list[str]:
        if not (workers := self._workers(step_num, mode)):
            raise TensorUnavailableForStep(self.name, step_num, mode)
        return workers

    def value(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> NDArray[Any]:
        record = self._record(step_num, mode, worker)
        if not record.is_raw:
            raise TensorUnavailableForStep(self.name, step_num, mode, bool(record.stored()))
        return record.value()

    def values(self, mode: ModeKeys = GLOBAL, worker: str | None = None) -> dict[int, NDArray[Any]]:
        return {step: self.value(step, mode, worker) for step in self.steps(mode)}

    def shape(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> tuple[int, ...]:
        if (shape := self._record(step_num, mode, worker).shape()) is None:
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
        """A stored reduction, or else one computed from the raw value."""
        if reduction_name not in _OPS:
            raise SMDebugValueError(f"{reduction_name!r} is no reduction. Use {', '.join(_OPS)}.")
        record = self._record(step_num, mode, worker)
        try:
            return record.reduction(reduction_name, abs)
        except NotFoundError:
            raise TensorUnavailableForStep(
                self.name, step_num, mode, bool(record.stored())
            ) from None

    def reduction_values(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> dict[tuple[str, bool], NDArray[Any]]:
        """The stored reductions, by (name, whether of the absolute values)."""
        record = self._record(step_num, mode, worker)
        return {key: record.reduction(*key) for key in record.stored()}

    def _workers(self, step: int, mode: ModeKeys) -> list[str]:
        in_view = self.trial._has(step, mode)
        return sorted(self._core.workers(step, core_mode(mode))) if in_view else []

    def _record(self, step: int, mode: ModeKeys, worker: str | None) -> _Record:
        if not (workers := self._workers(step, mode)):
            state = self.trial.has_passed_step(step, mode)
            # The step may have come just now.
            if not (workers := self._workers(step, mode)):
                if state == StepState.AVAILABLE:
                    raise TensorUnavailableForStep(self.name, step, mode)
                is_coming = state == StepState.NOT_YET_AVAILABLE
                raise (StepNotYetAvailable if is_coming else StepUnavailable)(step, mode)
        if worker and worker not in workers:
            raise InvalidWorker(worker)
        worker, view, latest = worker or workers[0], self.trial._view, self._core
        # Of the values that were saved under one name in one step, the last counts.
        for name in (f"{self.name}#{count}" for count in itertools.count(1)):
            repeat = view.core.tensor(name) if name in view.names else None
            if repeat is None or worker not in repeat.workers(step, core_mode(mode)):
                break
            latest = repeat
        return _Record(latest, step, core_mode(mode), worker)
