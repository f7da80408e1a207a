"""Reduces many tensors' curves to the cells of a heat map."""

from __future__ import annotations

import numpy as np

from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.table import Integers, Numbers
from tensortap._query.tensor import Tensor
from tensortap._reporters.report._charts import Json, Saved, as_json, as_text, packed

TITLES = {
    "output": "Activations",
    "activation_gradient": "Gradients of activations",
    "gradient": "Gradients of parameters",
}
_MOST_COLUMNS = 160
# The watch saves this many steps up to an incident.
_WATCHED_STEPS = 8


def is_on_map(tensor: Tensor, kind: str) -> bool:
    return tensor.kind == kind and not tensor._is_loss


class HeatMap:
    """The size of each tensor (rows) at each saved step (columns).

    A cell holds the log10 of the size: -inf if all elements are zero, inf for a NaN or Inf, and NaN
    if nothing was saved. A column that merges several steps shows the largest, so that it hides
    neither a spike nor a NaN.
    """

    def __init__(self, steps: Integers, incidents: list[Finding], mode: modes) -> None:
        """`steps` are those of all rows. Those up to the first NaN, or spike, are not merged."""
        own = [one for one in incidents if one.mode is mode]
        first = next((one for one in own if one.rule == "nonfinite"), own[0] if own else None)
        self._unmerged = np.arange(1 - _WATCHED_STEPS, 2) + first.step if first else np.zeros(0)
        self._steps = steps
        self._starts = self._merge(steps, np.arange(len(steps)))
        self._firsts, self._lasts = steps[self._starts], _ends(steps, self._starts)
        self._measures: dict[str, str] = {}
        self._rows: dict[str, Numbers] = {}

    def _merge(self, firsts: Integers, places: Integers) -> Integers:
        """Return where the merged columns start. Each takes an equal range of `places`."""
        width = int(places.max(initial=0)) // _MOST_COLUMNS + 1
        is_start = np.diff(places // width, prepend=-1) > 0
        return np.flatnonzero(is_start | np.isin(firsts, self._unmerged))

    def add(self, curve: Saved) -> None:
        with np.errstate(all="ignore"):
            measure, size = _size(curve)
            row = np.where(curve.nonfinite, np.inf, size)
            if len(row) < len(self._steps):
                row, own = np.full(len(self._steps), np.nan), row
                row[np.searchsorted(self._steps, curve.steps)] = own
            cells = np.log10(np.fmax.reduceat(row, self._starts))
        if not np.isnan(cells).all():
            self._measures[curve.tensor.name] = measure
            self._rows[curve.tensor.name] = cells

    def extend(self, later: HeatMap) -> None:
        """Take in the steps that a live run has added. After that, no row can be added."""
        if not later:
            return
        # The watch may also write earlier steps, which join the column that covers them.
        both = np.concatenate([self._firsts, later._firsts])
        lasts = np.concatenate([self._lasts, later._lasts])
        order = np.argsort(both, kind="stable")
        firsts, lasts = both[order], np.maximum.accumulate(lasts[order])
        starts = np.flatnonzero(firsts > np.append(-1, lasts[:-1]))
        self._unmerged = later._unmerged
        if len(starts) > 2 * _MOST_COLUMNS:
            starts = starts[self._merge(firsts[starts], firsts[starts] - firsts[0])]
        self._measures |= later._measures
        for name in self._measures:
            parts = (m._rows.get(name, np.full(len(m._firsts), np.nan)) for m in (self, later))
            self._rows[name] = np.fmax.reduceat(np.concatenate(list(parts))[order], starts)
        self._firsts, self._lasts = firsts[starts], _ends(lasts, starts)

    def __len__(self) -> int:
        return len(self._rows)

    def contents(self) -> Json:
        return {
            "names": list(self._measures),
            "measures": list(self._measures.values()),
            "firsts": self._firsts.tolist(),
            "lasts": self._lasts.tolist(),
            "rows": packed(as_json([as_text(self._rows[name], 4) for name in self._measures])),
        }


def _ends(steps: Integers, starts: Integers) -> Integers:
    return steps[np.append(starts[1:], len(steps)) - 1] if len(steps) else steps


def _size(curve: Saved) -> tuple[str, Numbers]:
    """Return the best measure of size that the saved reductions allow, and its name."""
    saved = curve.reductions
    # A step with a NaN is drawn as such, whatever its size.
    finite = curve.numel - (
        curve.or_zero("isinf") if "isinf" in saved and saved["isinf"].any() else 0
    )
    has_count = (curve.numel >= 0).all()
    if "l2" in saved and has_count:
        return "RMS", saved["l2"] / np.sqrt(finite)
    if "l1" in saved and has_count:
        return "abs_mean", saved["l1"] / finite
    for name in ("abs_mean", "abs_max", "std", "max", "mean", "l2", "l1"):
        if name in saved:
            return name, np.abs(saved[name])
    return "", np.full(len(curve.steps), np.nan)
