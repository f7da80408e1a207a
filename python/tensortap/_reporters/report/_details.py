"""What the page shows of one tensor."""

from __future__ import annotations

import numpy as np

from tensortap._errors import NotFoundError, StorageError, warn
from tensortap._reporters.report._series import Json, Series, as_text, curve, some_of

# A histogram takes about as much room as this many points of each curve.
_POINTS_A_HISTOGRAM = 16
_MOST_HISTOGRAMS = 60


def details_of(series: Series, points: int) -> Json:
    last = (int(series.steps[-1]), series.mode, series.worker)
    reductions, histograms = series.reductions, []
    if "value" in reductions and (series.numel == 1).all():
        reductions = {"value": reductions["value"]}
    else:
        histograms = _histograms(series, min(points // _POINTS_A_HISTOGRAM, _MOST_HISTOGRAMS))
    return {
        "shape": series.tensor._known_shape(*last),
        "dtype": series.tensor.dtype(*last),
        "saved": len(series.steps),
        "thinned": len(series.steps) > points,
        "curves": {name: curve(series.steps, row, points) for name, row in reductions.items()},
        "nonfinite": some_of(series.steps[series.nonfinite()], points),
        "histograms": histograms,
    }


def _telling_rows(series: Series, count: int) -> list[int]:
    """Evenly spread, and with them the largest value's, and the first non-finite and its eve."""
    rows = set(np.linspace(0, len(series.steps) - 1, count).round().astype(int).tolist())
    rows.add(int(series.count("abs_max").argmax()))
    first_bad = int(series.nonfinite().argmax())
    return sorted(rows | {first_bad, max(first_bad - 1, 0)})


def _histograms(series: Series, count: int) -> list[Json]:
    found = []
    for row in _telling_rows(series, count):
        step = int(series.steps[row])
        try:
            edges, counts = series.tensor.histogram(step, series.mode, series.worker)
        except NotFoundError:
            continue
        except StorageError as damage:
            warn(str(damage))
            continue
        if len(counts):
            found.append({"step": step, "edges": as_text(edges, 8), "counts": counts.tolist()})
    return found
