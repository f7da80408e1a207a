"""Finds where two runs first diverge."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace
from numbers import Real

from tensortap import _arguments as check
from tensortap._errors import ArgumentError, NotFoundError, StorageError
from tensortap._modes import modes
from tensortap._query.pairs import (
    Pair,
    Pairing,
    Tolerance,
    as_trial,
    compare,
    first_difference,
    pair_tensors,
    shared_rows,
)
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
    """Like `diff`, and calls `progress` with the number of tensors done and their total."""
    for name, value in (("rtol", rtol), ("atol", atol)):
        if not isinstance(value, Real):
            check.refuse(name, "a number", value)
        if not 0 <= value < math.inf:
            raise ArgumentError(f"{name} must be finite and 0 or more, not {value}.")
    a, b = as_trial("a", a), as_trial("b", b)
    pairing, tolerance = pair_tensors(a, b), Tolerance(rtol, atol)
    found = (
        _at_first_step(a, pairing.pairs, tolerance)
        or _at_any_step(a, pairing.pairs, tolerance, progress)
        or _in_one_run_only(a, b, pairing)
    )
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


def _in_order(a: Trial, pairs: list[Pair], global_step: int) -> list[Pair]:
    names = a.tensor_names(step=global_step, mode=modes.GLOBAL)
    order = {name: position for position, name in enumerate(names)}
    return sorted((p for p in pairs if p.a.name in order), key=lambda pair: order[pair.a.name])


def _at_first_step(a: Trial, pairs: list[Pair], tolerance: Tolerance) -> Difference | None:
    """Most runs that differ do so at their first step, which is quick to read."""
    for first in a.steps(modes.GLOBAL)[:1]:
        mode, step = a.mode(first), a.mode_step(first)
        for pair in _in_order(a, pairs, first):
            # `_at_any_step` warns about a damaged record later.
            with contextlib.suppress(NotFoundError, StorageError):
                if evidence := compare(pair, mode, step, tolerance):
                    return _divergence(a, pair, mode, step, evidence)
    return None


def _at_any_step(
    a: Trial, pairs: list[Pair], tolerance: Tolerance, progress: check.Progress | None
) -> Difference | None:
    earliest = math.inf
    found: dict[Pair, Difference] = {}
    share_a_step = False
    for done, pair in enumerate(pairs, 1):
        rows = shared_rows(pair)
        share_a_step |= len(rows.step) > 0
        if result := first_difference(pair, rows, tolerance, earliest):
            row, evidence = result
            if rows.global_step[row] < earliest:
                earliest, found = int(rows.global_step[row]), {}
            found[pair] = _divergence(a, pair, *rows.place(row), evidence)
        if progress:
            progress(done, len(pairs))
    if pairs and not share_a_step:
        raise NotFoundError(
            "the runs saved no tensor at the same step, so there is nothing to compare. Record both"
            " with the same save_config, and with the model in the same mode, train() or eval()."
        )
    if not found:
        return None
    return found[next(iter(_in_order(a, list(found), int(earliest)) or found))]


def _in_one_run_only(a: Trial, b: Trial, pairing: Pairing) -> Difference | None:
    agree = (
        "the runs agree in all that both saved." if pairing.pairs else "the runs share no tensor."
    )
    firsts = [
        (steps[0], trial, tensor)
        for trial, tensors in ((a, pairing.only_in_a), (b, pairing.only_in_b))
        for tensor in tensors
        if (steps := tensor.steps(modes.GLOBAL))
    ]
    if firsts:
        first, trial, tensor = min(firsts, key=lambda entry: entry[0])
        return _difference_at(tensor, trial.mode(first), trial.mode_step(first), None, agree)
    if not pairing.pairs:
        raise NotFoundError("neither run has saved a tensor, so there is nothing to compare.")
    for one, other in ((a, b), (b, a)):
        if extra := [worker for worker in one.workers() if worker not in other.workers()]:
            message = f"{agree} Only {_name(one)} has {abridged(extra)}."
            return Difference(step=0, tensor=None, message=message, worker=extra[0])
        for mode in one.modes() if other._run.state() != "live" else ():
            count, fewer = one._step_count(mode), other._step_count(mode)
            if count > fewer:
                steps_text = (
                    f"step {fewer}" if count == fewer + 1 else f"steps {fewer} to {count - 1}"
                )
                message = f"{agree} Only {_name(one)} has {mode.name.lower()} {steps_text}."
                return Difference(step=fewer, tensor=None, message=message, mode=mode)
    return None
