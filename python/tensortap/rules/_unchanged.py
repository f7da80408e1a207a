"""Finds the trainable parameters that are the same at their first and their last saved step."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.table import Numbers
from tensortap._query.tensor import Tensor
from tensortap._text import abridged, counted
from tensortap.rules._base import Inventory, Rule

# A layer may be dropped for some steps, and gradients may be accumulated. A live run gets longer,
# since `check --follow` cannot take a finding back.
_FEWEST_STEPS = 16
_FEWEST_STEPS_IF_LIVE = 64
NEGLIGIBLE_GRADIENT = 1e-7
STATISTICS = ("min", "max", "mean", "l2")


@dataclass(frozen=True)
class Unchanged:
    mode: modes
    first: int
    last: int
    parameters: list[Tensor]
    with_gradients: list[Tensor]
    """Those whose gradient is more than a rounding error."""
    is_everything: bool
    """Whether no parameter with a gradient has changed."""

    @property
    def when(self) -> str:
        return f"from {self.mode.name.lower()} step {self.first} to {self.last}"

    def dtype_of(self, parameter: Tensor) -> str:
        return parameter.dtype(self.last, self.mode)

    def has_matrix(self, parameters: list[Tensor]) -> bool:
        shapes = (one._describe(self.last, self.mode, None).shape for one in parameters)
        return any(len(shape or ()) > 1 for shape in shapes)

    def finding(self, rule: Rule, parameter: Tensor | None, message: str) -> Finding:
        worker = parameter.workers(self.last, self.mode)[0] if parameter else None
        return rule.finding(parameter, self.first, message, mode=self.mode, worker=worker)


def statistics_at(
    inventory: Inventory, names: list[str], step: int, worker: str | None = None
) -> Numbers:
    """Return a row for each of STATISTICS and a column for each tensor, which is NaN if unsaved."""
    table = inventory.query(names, inventory.training_mode, worker).table(step, step)
    if not len(table._steps):
        return np.full((len(STATISTICS), len(names)), np.nan)
    return np.array([table._load(STATISTICS)[name][:, 0] for name in STATISTICS])


class _Search:
    """While a run is followed, it reads only those parameters that have not changed so far."""

    def __init__(self, inventory: Inventory) -> None:
        parameters = inventory.of_kind("parameter")
        self._trained = {one.name for one in parameters if inventory.counterpart(one, "gradient")}
        names = self._trained | {one.name for one in inventory.trainable}
        self._left = [one for one in parameters if one.name in names]
        self._clock = self._left[0].name if self._left else ""  # Its saved steps stand for all.
        self._first: Numbers | None = None
        self._cursor: object = None
        self._result: Unchanged | None = None

    def advance(self, inventory: Inventory) -> Unchanged | None:
        if not self._left or self._cursor is inventory.cursor:
            return self._result
        self._cursor, mode = inventory.cursor, inventory.training_mode
        steps = inventory.steps_of(self._clock, mode)
        is_live = inventory.trial._run.state() == "live"
        if not steps or steps[-1] - steps[0] < (
            _FEWEST_STEPS_IF_LIVE if is_live else _FEWEST_STEPS
        ):
            return None
        names = [one.name for one in self._left]
        first = statistics_at(inventory, names, steps[0]) if self._first is None else self._first
        last = statistics_at(inventory, names, steps[-1])
        is_known = np.isfinite(first) & np.isfinite(last)
        has_changed = (is_known & (first != last)).any(axis=0)
        is_same = is_known[-1] & ~has_changed
        same = [one for one, flag in zip(self._left, is_same, strict=True) if flag]
        self._left = [one for one, flag in zip(self._left, has_changed, strict=True) if not flag]
        self._first = first[:, ~has_changed]
        with_gradients = _with_gradients(same, steps[-1], inventory)
        is_everything = bool(with_gradients) and self._trained <= {one.name for one in self._left}
        self._result = Unchanged(mode, steps[0], steps[-1], same, with_gradients, is_everything)
        return self._result


def _with_gradients(parameters: list[Tensor], step: int, inventory: Inventory) -> list[Tensor]:
    pairs = [(p, g.name) for p in parameters if (g := inventory.counterpart(p, "gradient"))]
    table = inventory.query([name for _, name in pairs], inventory.training_mode).table(step, step)
    if not len(table._steps):
        return []
    table._load(["l1", "zeros", "numel", "abs_mean"])
    # Average over the nonzero elements only, since an embedding's gradient is mostly zeros.
    nonzero = np.maximum(table["numel"] - np.nan_to_num(table["zeros"]), 1)
    sizes = np.fmax(table["l1"] / nonzero, table["abs_mean"]).ravel()
    return [p for (p, _), size in zip(pairs, sizes, strict=True) if size >= NEGLIGIBLE_GRADIENT]


def find_unchanged(inventory: Inventory) -> Unchanged | None:
    """Return None if the parameters were not saved over enough steps to tell."""
    return inventory.keep("unchanged", lambda: _Search(inventory)).advance(inventory)


def name_parameters(parameters: list[Tensor], inventory: Inventory) -> str:
    """Name them by the outermost modules that have no other trainable parameter."""

    def paths_of(tensor: Tensor) -> list[str]:
        parts = tensor.name.split(".")
        return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]

    chosen = set(parameters)
    trainable = inventory.trainable or inventory.of_kind("parameter")
    others = {path for one in trainable if one not in chosen for path in paths_of(one)}
    outermost = (
        next((p for p in paths_of(one) if p not in others), one.name) for one in parameters
    )
    return (
        f"{counted(len(parameters), 'parameter')} ({abridged(list(dict.fromkeys(outermost)), 5)})"
    )
