"""The size of each layer's tensors, by steps."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tensortap._reporters.report._series import Integers, Json, Numbers, Series, as_text, packed

TITLES = {
    "output": "Activations",
    "activation_gradient": "Gradients of activations",
    "gradient": "Gradients of parameters",
}
_MOST_COLUMNS = 160


class HeatMap:
    """A cell is the log10 of a size: -inf if all is zero, inf for a NaN or Inf, NaN if not saved.

    Its columns are the saved steps, however far apart. Where a column stands for several, it shows
    the largest, so that neither a spike nor a NaN is lost.
    """

    def __init__(self) -> None:
        self._tensors: list[int] = []
        self._measures: list[str] = []
        self._rows: list[tuple[Integers, Numbers]] = []

    def add(self, index: int, series: Series) -> None:
        with np.errstate(all="ignore"):
            measure, size = _size(series)
            cells = np.where(series.nonfinite(), np.inf, np.log10(size)).astype(np.float32)
        if np.isnan(cells).all():
            return
        steps = series.steps
        if self._rows and np.array_equal(steps, self._rows[-1][0]):
            steps = self._rows[-1][0]  # One copy serves most rows.
        self._tensors.append(index)
        self._measures.append(measure)
        self._rows.append((steps, cells))

    def __len__(self) -> int:
        return len(self._rows)

    def contents(self, close_up: Iterable[int]) -> Json:
        """The steps in `close_up` keep a column each."""
        steps = np.unique(np.concatenate(list({id(s): s for s, _ in self._rows}.values())))
        firsts = np.union1d(
            np.arange(0, len(steps), -(-len(steps) // _MOST_COLUMNS)),
            np.flatnonzero(np.isin(steps, [s + after for s in close_up for after in (0, 1)])),
        )
        rows = []
        for own_steps, cells in self._rows:
            row = np.full(len(steps), np.nan, np.float32)
            row[np.searchsorted(steps, own_steps)] = cells
            rows.append(as_text(np.fmax.reduceat(row, firsts), 4))
        return {
            "tensors": self._tensors,
            "measures": self._measures,
            "firsts": steps[firsts].tolist(),
            "lasts": steps[np.append(firsts[1:], len(steps)) - 1].tolist(),
            "rows": packed(rows),
        }


def _size(series: Series) -> tuple[str, Numbers]:
    saved = series.reductions
    finite = series.numel - series.count("isnan") - series.count("isinf")
    has_count = (series.numel >= 0).all()
    if "l2" in saved and has_count:
        return "RMS", saved["l2"] / np.sqrt(finite)
    if "l1" in saved and has_count:
        return "abs_mean", saved["l1"] / finite
    for name in ("abs_mean", "abs_max", "std", "max", "mean", "l2", "l1"):
        if name in saved:
            return name, np.abs(saved[name])
    return "", np.full(len(series.steps), np.nan)
