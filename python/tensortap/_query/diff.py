"""Finds where two runs first diverge."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real

import numpy as np

from tensortap import _arguments as check
from tensortap import _html
from tensortap._errors import ArgumentError, DamagedValueError, NotFoundError, warn
from tensortap._modes import modes
from tensortap._query.pairs import (
    Pair,
    Pairing,
    SharedSteps,
    Tolerance,
    as_trial,
    compare,
    pair_tensors,
    shared_steps,
)
from tensortap._query.table import Flags, Table
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._text import abridged, counted, printable


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The first place at which two runs differ. `str(difference)` is its message.

    Args:
        step, mode, worker: Where the runs differ.
        tensor, layer, call: What differs, or None if one run merely has more steps or workers.
        message: A description, with the values of both runs.
        only_in_a, only_in_b: The names of the tensors that the other run lacks.

    Example:
        >>> if difference := tt.diff("runs/a", "runs/b"):
        ...     print(difference.step, difference.tensor)
        0 fc.weight
    """

    step: int
    tensor: str | None
    message: str
    mode: modes = modes.TRAIN
    worker: str | None = None
    layer: str | None = None
    call: int | None = None
    only_in_a: tuple[str, ...] = ()
    only_in_b: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.message

    def _repr_html_(self) -> str:
        return _html.section(_html.paragraph(self.message))


def diff(
    a: Trial | check.PathLike, b: Trial | check.PathLike, rtol: float = 1e-4, atol: float = 1e-7
) -> Difference | None:
    """Return the first tensor, in execution order, that differs between two runs, or None.

    If all shared values agree, the difference is a tensor, worker or step that only one run has.
    A step is ignored if both runs ran it, but only one of them saved it.

    Args:
        a, b: The runs, as Trials or as folders.
        rtol, atol: The relative and the absolute tolerance, as in `numpy.isclose`.

    Example:
        >>> tt.diff("runs/a", "runs/a") is None
        True
    """
    return find_difference(a, b, rtol, atol)


def find_difference(
    a: Trial | check.PathLike,
    b: Trial | check.PathLike,
    rtol: float,
    atol: float,
    progress: check.Progress | None = None,
) -> Difference | None:
    """Like `diff`, and calls `progress` as it goes."""
    for name, value in (("rtol", rtol), ("atol", atol)):
        if not isinstance(value, Real):
            check.refuse(name, "a number", value)
        if not 0 <= value < math.inf:
            raise ArgumentError(f"{name} must be finite and 0 or more, not {value}.")
    a, b = as_trial("a", a), as_trial("b", b)
    pairing, tolerance = pair_tensors(a, b), Tolerance(rtol, atol)
    found = _first_divergence(a, b, pairing.pairs, tolerance, progress)
    found = found or _in_one_run_only(a, b, pairing)
    if found is None:
        return None
    only_a, only_b = (
        tuple(t.name for t in side) for side in (pairing.only_in_a, pairing.only_in_b)
    )
    notes = [
        f" Only {_name(trial)} has {counted(len(names), 'tensor')}: {abridged(names)}."
        for trial, names in ((a, only_a), (b, only_b))
        if names
    ]
    message = found.message + "".join(notes)
    return replace(found, message=message, only_in_a=only_a, only_in_b=only_b)


def _name(trial: Trial) -> str:
    return printable(str(trial.path))


def _difference_at(
    tensor: Tensor, mode: modes, step: int, worker: str | None, message: str
) -> Difference:
    return Difference(
        step=step,
        tensor=tensor.name,
        message=message,
        mode=mode,
        worker=worker,
        layer=tensor.layer,
        call=tensor.call,
    )


def _divergence(a: Trial, pair: Pair, mode: modes, step: int, evidence: str) -> Difference:
    tensor = pair.a
    place = printable(tensor.name) + (f" ({printable(c)})" if (c := tensor.layer_class) else "")
    worker = f" on {pair.worker_a}" if len(a.workers()) > 1 else ""
    when = f"{mode.name.lower()} step {step}{worker}"
    message = f"the runs first diverge at {when}, in {place}: {evidence}."
    return _difference_at(tensor, mode, step, pair.worker_a, message)


class _Search:
    """Finds the first step at which any pair differs, and the pairs that may differ there."""

    def __init__(self, a: Trial, tolerance: Tolerance) -> None:
        self._a, self._tolerance = a, tolerance
        self.global_step: float = math.inf
        self.suspects: list[tuple[Pair, modes, int]] = []

    def is_needed(self, table: Table) -> Flags:
        if self.global_step == math.inf:
            return np.full(len(table._steps), True)
        global_step = partial(self._a.global_step, table._query.mode)
        kept = bisect.bisect(table.steps, self.global_step, key=global_step)
        return np.arange(len(table._steps)) < kept

    def add(self, part: SharedSteps) -> None:
        suspects = part.suspects(self._tolerance)
        for at in np.flatnonzero(suspects.any(axis=0)).tolist():
            rows = np.flatnonzero(suspects[:, at]).tolist()
            global_step = self._a.global_step(part.mode, part.a.steps[at])
            places = [(part.pairs[row], part.mode, part.a.steps[at]) for row in rows]
            if global_step >= self.global_step:
                self.suspects += places if global_step == self.global_step else []
                return
            if any(self.evidence(*place) for place in places):
                self.global_step, self.suspects = global_step, places
                return

    def evidence(self, pair: Pair, mode: modes, step: int) -> str | None:
        try:
            return compare(pair, mode, step, self._tolerance)
        except DamagedValueError as error:
            warn(str(error))
            return None


def _first_divergence(
    a: Trial, b: Trial, pairs: list[Pair], tolerance: Tolerance, progress: check.Progress | None
) -> Difference | None:
    search, share_a_step, done = _Search(a, tolerance), False, 0.0
    for part in shared_steps(a, b, pairs, search.is_needed):
        share_a_step |= bool(part.both.any())
        search.add(part)
        done += part.share_of_work
        if progress:
            progress(round(done * 1000), 1000)
    if pairs and not share_a_step:
        raise NotFoundError(
            "the runs saved no tensor at the same step, so there is nothing to compare. Record both"
            " with the same save_config, and with the model in the same mode, train() or eval()."
        )
    if not search.suspects:
        return None
    _, mode, step = search.suspects[0]
    order = {name: position for position, name in enumerate(a.tensor_names(step=step, mode=mode))}
    for place in sorted(search.suspects, key=lambda one: order.get(one[0].a.name, len(order))):
        if evidence := search.evidence(*place):
            return _divergence(a, *place, evidence)
    return None


def _in_one_run_only(a: Trial, b: Trial, pairing: Pairing) -> Difference | None:
    agree = (
        "the runs agree in all that both saved." if pairing.pairs else "the runs share no tensor."
    )
    firsts = []
    for trial, tensors in ((a, pairing.only_in_a), (b, pairing.only_in_b)):
        query = trial._query([tensor.name for tensor in tensors], modes.GLOBAL, is_any_worker=True)
        if (table := query.table()._at(slice(1))).steps:
            firsts.append((table.steps[0], trial, tensors[int((table["_is_raw"] >= 0).argmax())]))
    if firsts:
        first, trial, tensor = min(firsts, key=lambda entry: entry[0])
        return _difference_at(tensor, trial.mode(first), trial.mode_step(first), None, agree)
    if not pairing.pairs:
        raise NotFoundError("neither run has saved a tensor, so there is nothing to compare.")
    for one, other in ((a, b), (b, a)):
        shared = set(other.workers())
        if extra := [worker for worker in one.workers() if worker not in shared]:
            message = f"{agree} Only {_name(one)} has {abridged(extra)}."
            return Difference(step=0, tensor=None, message=message, worker=extra[0])
        for mode in one.modes() if other._run.state() != "live" else ():
            count, fewer = one._run.step_count(mode.value), other._run.step_count(mode.value)
            if count > fewer:
                steps_text = (
                    f"step {fewer}" if count == fewer + 1 else f"steps {fewer} to {count - 1}"
                )
                message = f"{agree} Only {_name(one)} has {mode.name.lower()} {steps_text}."
                return Difference(step=fewer, tensor=None, message=message, mode=mode)
    return None
