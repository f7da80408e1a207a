"""Reduces a run's curves to the data of the report's charts."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap._errors import NotFoundError, StorageError, warn
from tensortap._modes import is_training
from tensortap._query.curve import Curve, Numbers

Integers = NDArray[np.int64]
Json = dict[str, Any]

_LOSS_POINTS = 2000
_MOST_LOSSES = 12
# A histogram takes about as much room as this many points of each curve.
_POINTS_PER_HISTOGRAM = 16
_MOST_HISTOGRAMS = 60
HEAT_MAP_TITLES = {
    "output": "Activations",
    "activation_gradient": "Gradients of activations",
    "gradient": "Gradients of parameters",
}
_MOST_COLUMNS = 160


def _thinned(values: Numbers, most: int) -> Integers:
    """Choose about `most` rows, including the first and the last.

    The rows are cut into stretches. Each keeps its minimum, its maximum and its first NaN or Inf.
    """
    if len(values) <= most:
        return np.arange(len(values))
    length = -(-len(values) // (most // 2))
    stretches = np.pad(values, (0, -len(values) % length), "edge").reshape(-1, length)
    finite = np.isfinite(stretches)
    picks = [
        np.where(finite, stretches, np.inf).argmin(axis=1),
        np.where(finite, stretches, -np.inf).argmax(axis=1),
        finite.argmin(axis=1),
    ]
    picks[2] = np.where(finite.all(axis=1), picks[0], picks[2])
    rows = np.stack(picks) + np.arange(len(stretches)) * length
    return np.union1d(np.minimum(rows, len(values) - 1), [0, len(values) - 1])


def _as_text(values: Numbers, digits: int = 6) -> str:
    """Join the numbers with commas, since JSON has no NaN or Inf."""
    return ",".join(map(f"{{:.{digits}g}}".format, values.tolist()))


def _line(steps: Integers, values: Numbers, most: int) -> Json:
    rows = _thinned(values, most)
    return {"steps": steps[rows].tolist(), "values": _as_text(values[rows])}


def _spread_out(steps: Integers, most: int) -> list[int]:
    """Choose about `most` of the steps, evenly spread. The first one is always kept."""
    if len(steps) > most:
        stretch = (steps - steps[0]) // max(1, (steps[-1] - steps[0]) // most)
        steps = steps[np.unique(stretch, return_index=True)[1]]
    return [int(step) for step in steps]


def packed(contents: object) -> str:
    """Compress data that the page unpacks only when it is shown."""
    text = json.dumps(contents, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(zlib.compress(text.encode())).decode()


def losses_of(losses: list[Curve]) -> Json:
    """Put all losses on one axis. Each validation is drawn as its mean, at the last train step."""
    drawable = [s for s in losses if "value" in s.reductions or "mean" in s.reductions]
    training = max((s for s in drawable if is_training(s.mode)), key=len, default=None)
    # A loss that is called many times a step must not crowd out the others.
    drawable.sort(key=lambda curve: curve.tensor.call or 0)
    curves = []
    for curve in drawable[:_MOST_LOSSES]:
        steps, saved = curve["step"], curve.reductions
        values = saved["value"] if "value" in saved else saved["mean"]
        if "value" in saved and "mean" in saved:
            values = np.where(curve["numel"] == 1, values, saved["mean"])
        values = np.where(curve.nonfinite, np.nan, values)
        if training and curve.mode is not training.mode:
            before = np.searchsorted(training["global_step"], curve["global_step"]) - 1
            steps, stretch = np.unique(training["step"][np.maximum(before, 0)], return_inverse=True)
            values = np.bincount(stretch, values) / np.bincount(stretch)
        curves.append(
            {
                "tensor": curve.tensor.name,
                "mode": curve.mode.name.lower(),
                "nonfinite": _spread_out(steps[~np.isfinite(values)], _LOSS_POINTS // 4),
                **_line(steps, values, _LOSS_POINTS),
            }
        )
    return {
        "axis": training.mode.name.lower() if training else None,
        "curves": curves,
        "more": len(drawable) - len(curves),
    }


def details_of(curve: Curve, points: int) -> Json:
    """Return the curves and histograms that the page shows when this tensor is chosen."""
    last = curve.tensor._describe(curve.step(-1), curve.mode, curve.worker)
    reductions, histograms = curve.reductions, []
    if "value" in reductions and (curve["numel"] == 1).all():
        reductions = {"value": reductions["value"]}
    else:
        histograms = _histograms(curve, min(points // _POINTS_PER_HISTOGRAM, _MOST_HISTOGRAMS))
    return {
        "shape": last.shape,
        "dtype": last.dtype,
        "saved": len(curve),
        "thinned": len(curve) > points,
        "curves": {name: _line(curve["step"], row, points) for name, row in reductions.items()},
        "nonfinite": _spread_out(curve["step"][curve.nonfinite], points),
        "histograms": histograms,
    }


def _histogram_rows(curve: Curve, count: int) -> list[int]:
    """Choose evenly spread rows, the peak, and the first NaN or Inf with the row before it."""
    rows = set(np.linspace(0, len(curve) - 1, count).round().astype(int).tolist())
    rows.add(int(curve.or_zero("abs_max").argmax()))
    first_bad = int(curve.nonfinite.argmax())
    return sorted(rows | {first_bad, max(first_bad - 1, 0)})


def _histograms(curve: Curve, count: int) -> list[Json]:
    found = []
    for row in _histogram_rows(curve, count):
        step = curve.step(row)
        try:
            edges, counts = curve.tensor.histogram(step, curve.mode, curve.worker)
        except NotFoundError:
            continue
        except StorageError as damage:
            warn(str(damage))
            continue
        if len(counts):
            found.append({"step": step, "edges": _as_text(edges, 8), "counts": counts.tolist()})
    return found


class HeatMap:
    """The size of each tensor (rows) at each saved step (columns).

    A cell holds the log10 of the size: -inf if all elements are zero, inf for a NaN or Inf, and NaN
    if nothing was saved. A column that merges several steps shows the largest, so that it hides
    neither a spike nor a NaN.
    """

    def __init__(self) -> None:
        self._tensors: list[int] = []
        self._measures: list[str] = []
        self._rows: list[tuple[Integers, Numbers]] = []

    def add(self, index: int, curve: Curve) -> None:
        with np.errstate(all="ignore"):
            measure, size = _size(curve)
            cells = np.where(curve.nonfinite, np.inf, np.log10(size)).astype(np.float32)
        if np.isnan(cells).all():
            return
        steps = curve["step"]
        if self._rows and np.array_equal(steps, self._rows[-1][0]):
            steps = self._rows[-1][0]  # Share one array among the rows, to save memory.
        self._tensors.append(index)
        self._measures.append(measure)
        self._rows.append((steps, cells))

    def __len__(self) -> int:
        return len(self._rows)

    def contents(self, unmerged: Iterable[int]) -> Json:
        """Return the map's data. Each step in `unmerged` gets a column of its own."""
        steps = np.unique(np.concatenate(list({id(s): s for s, _ in self._rows}.values())))
        firsts = np.union1d(
            np.arange(0, len(steps), -(-len(steps) // _MOST_COLUMNS)),
            np.flatnonzero(np.isin(steps, [s + after for s in unmerged for after in (0, 1)])),
        )
        rows = []
        for own_steps, cells in self._rows:
            row = np.full(len(steps), np.nan, np.float32)
            row[np.searchsorted(steps, own_steps)] = cells
            rows.append(_as_text(np.fmax.reduceat(row, firsts), 4))
        return {
            "tensors": self._tensors,
            "measures": self._measures,
            "firsts": steps[firsts].tolist(),
            "lasts": steps[np.append(firsts[1:], len(steps)) - 1].tolist(),
            "rows": packed(rows),
        }


def _size(curve: Curve) -> tuple[str, Numbers]:
    """Return the best measure of size that the saved reductions allow, and its name."""
    saved = curve.reductions
    finite = curve["numel"] - curve.or_zero("isnan") - curve.or_zero("isinf")
    has_count = (curve["numel"] >= 0).all()
    if "l2" in saved and has_count:
        return "RMS", saved["l2"] / np.sqrt(finite)
    if "l1" in saved and has_count:
        return "abs_mean", saved["l1"] / finite
    for name in ("abs_mean", "abs_max", "std", "max", "mean", "l2", "l1"):
        if name in saved:
            return name, np.abs(saved[name])
    return "", np.full(len(curve), np.nan)
