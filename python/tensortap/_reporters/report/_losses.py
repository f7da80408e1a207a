"""The losses of all modes, on one axis."""

from __future__ import annotations

import numpy as np

from tensortap._modes import is_training
from tensortap._reporters.report._series import Json, Series, curve, some_of

_POINTS = 2000
_MOST_LOSSES = 12


def losses_of(losses: list[Series]) -> Json:
    """An evaluation is drawn as the mean of its steps, at the train step that it followed."""
    drawable = [s for s in losses if "value" in s.reductions or "mean" in s.reductions]
    clock = max(
        (s for s in drawable if is_training(s.mode)), key=lambda s: len(s.steps), default=None
    )
    # A loss that is called many times a step must not crowd out the others.
    drawable.sort(key=lambda series: series.tensor.call or 0)
    curves = []
    for series in drawable[:_MOST_LOSSES]:
        steps, saved = series.steps, series.reductions
        values = saved["value"] if "value" in saved else saved["mean"]
        if "value" in saved and "mean" in saved:
            values = np.where(series.numel == 1, values, saved["mean"])
        values = np.where(series.nonfinite(), np.nan, values)
        if clock and series.mode is not clock.mode:
            before = np.searchsorted(clock.global_steps, series.global_steps) - 1
            steps, stretch = np.unique(clock.steps[np.maximum(before, 0)], return_inverse=True)
            values = np.bincount(stretch, values) / np.bincount(stretch)
        curves.append(
            {
                "tensor": series.tensor.name,
                "mode": series.mode.name.lower(),
                "nonfinite": some_of(steps[~np.isfinite(values)], _POINTS // 4),
                **curve(steps, values, _POINTS),
            }
        )
    return {
        "axis": clock.mode.name.lower() if clock else None,
        "curves": curves,
        "more": len(drawable) - len(curves),
    }
