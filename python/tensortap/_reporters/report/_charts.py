"""Reduces a run's curves to the data of the report's charts."""

from __future__ import annotations

import base64
import json
import zlib
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensortap import _store
from tensortap._errors import DamagedValueError, NotFoundError, warn
from tensortap._modes import is_training, modes
from tensortap._query.nonfinite import COLUMNS, Masks
from tensortap._query.table import LAST_STEP, Flags, Integers, Numbers, Table
from tensortap._query.tensor import Tensor
from tensortap._text import printable

Json = dict[str, Any]

_LOSS_POINTS = 2000
_MOST_LOSSES = 12
# A histogram takes about as much room as this many points of each curve.
_POINTS_PER_HISTOGRAM = 16
_MOST_HISTOGRAMS = 60
VITALS = {"vitals/grad_norm": "Gradient norm", "vitals/lr": "Learning rate"}


@dataclass(frozen=True)
class Saved:
    """One row of a table, at the steps that saved its tensor."""

    tensor: Tensor
    mode: modes
    worker: str
    steps: Integers
    global_steps: Numbers
    """Only a loss has these."""
    numel: Numbers
    nonfinite: Flags
    reductions: dict[str, Numbers]
    has_raw: bool
    histograms: list[Json] = field(default_factory=list)

    @classmethod
    def of(
        cls, tensor: Tensor, table: Table, row: int, reductions: list[str], nonfinite: Flags
    ) -> Saved | None:
        flags = table["_is_raw"][row] >= 0
        kept = slice(None) if flags.all() else flags
        if not len(steps := table._steps[kept]):
            return None
        mode, worker = table._query.mode, str(table._query.worker)
        return cls(
            tensor,
            mode,
            worker,
            steps,
            table["global_step"][row, kept] if tensor._is_loss else np.zeros(0),
            table["numel"][row, kept],
            nonfinite[row, kept],
            {name: table[name][row, kept] for name in reductions if table._saved[name][row]},
            bool((table["_is_raw"][row] == 1).any()),
        )

    @property
    def is_scalar(self) -> bool:
        return "value" in self.reductions and bool((self.numel == 1).all())

    def or_zero(self, name: str) -> Numbers:
        """Return a reduction, with 0 at the steps that did not save it."""
        column = self.reductions.get(name, np.zeros(len(self.steps)))
        return np.where(np.isnan(column), 0, column)

    def for_loss_chart(self) -> Saved:
        """Return a copy that does not keep the whole table in memory."""
        kept = {n: one.copy() for n, one in self.reductions.items() if n in ("value", "mean")}
        copies = {
            name: getattr(self, name).copy() for name in ("global_steps", "numel", "nonfinite")
        }
        return replace(self, reductions=kept, **copies)


def read_saved(table: Table, tensors: list[Tensor], reductions: list[str]) -> list[Saved]:
    """`tensors` are those of the table. One that it has no step of is left out."""
    table._load([*COLUMNS, *reductions, *["global_step"] * any(t._is_loss for t in tensors)])
    nonfinite = Masks().nonfinite(table, tensors)
    rows = (Saved.of(one, table, row, reductions, nonfinite) for row, one in enumerate(tensors))
    return [one for one in rows if one]


def as_text(values: Numbers, digits: int = 6) -> str:
    """Join the numbers with commas, since JSON has no NaN or Inf."""
    return (f"%.{digits}g," * len(values))[:-1] % tuple(values.tolist())


def as_json(contents: object) -> str:
    return json.dumps(contents, separators=(",", ":"), allow_nan=False)


def json_object(members: dict[str, str]) -> str:
    """Make the JSON of an object whose values are JSON already."""
    return "{" + ",".join(f"{json.dumps(name)}:{text}" for name, text in members.items()) + "}"


def _spread_out(steps: Integers, most: int) -> list[int]:
    """Choose about `most` of the steps, evenly spread. The first one is always kept."""
    if len(steps) > most:
        stretch = (steps - steps[0]) // max(1, (steps[-1] - steps[0]) // most)
        steps = steps[np.unique(stretch, return_index=True)[1]]
    return [int(step) for step in steps]


def packed(text: str) -> str:
    """Compress JSON that the page unpacks only when it is shown."""
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def curves_of(all_saved: list[Saved], first: int = 0, last: int = LAST_STEP) -> Json:
    """Return the losses and the vitals, from step `first` to `last`."""
    vitals = [one for one in all_saved if one.tensor.name in VITALS and is_training(one.mode)]
    charts = [
        {"title": title, **_on_one_axis([one], first, last)}
        for name, title in VITALS.items()
        for one in vitals
        if one.tensor.name == name
    ]
    losses = _on_one_axis([one for one in all_saved if one.tensor._is_loss], first, last)
    return {"losses": losses, "vitals": charts}


def _on_one_axis(losses: list[Saved], first: int, last: int) -> Json:
    """Put all losses on one axis. Each validation is drawn as its mean, at the last train step."""
    drawable = [s for s in losses if "value" in s.reductions or "mean" in s.reductions]
    training = max(
        (s for s in drawable if is_training(s.mode)), key=lambda s: len(s.steps), default=None
    )
    # A loss that is called many times a step must not crowd out the others.
    drawable.sort(key=lambda curve: curve.tensor.call or 0)
    curves = []
    for curve in drawable[:_MOST_LOSSES]:
        steps, saved = curve.steps, curve.reductions
        values = saved["value"] if "value" in saved else saved["mean"]
        if "value" in saved and "mean" in saved:
            values = np.where(curve.numel == 1, values, saved["mean"])
        values = np.where(curve.nonfinite, np.nan, values)
        if training and curve.mode is not training.mode:
            before = np.searchsorted(training.global_steps, curve.global_steps) - 1
            steps, stretch = np.unique(training.steps[np.maximum(before, 0)], return_inverse=True)
            values = np.bincount(stretch, values) / np.bincount(stretch)
        # A point on each side lets the line reach the chart's edges.
        shown = slice(max(np.searchsorted(steps, first) - 1, 0), np.searchsorted(steps, last) + 1)
        steps, values = steps[shown], values[shown]
        curves.append(
            {
                "label": printable(curve.tensor.name),
                "mode": curve.mode.name.lower(),
                "nonfinite": _spread_out(steps[~np.isfinite(values)], _LOSS_POINTS // 4),
                **json.loads(_store.chart_lines(steps, [values], _LOSS_POINTS)[0]),
            }
        )
    return {
        "axis": training.mode.name.lower() if training else None,
        "curves": curves,
        "more": len(drawable) - len(curves),
    }


def details_of(curve: Saved, points: int) -> str:
    """Return the JSON of the curves and histograms that the page shows for a chosen tensor."""
    reductions = {"value": curve.reductions["value"]} if curve.is_scalar else curve.reductions
    reductions = {name: own for name, own in reductions.items() if name != "abs_argmax"}
    lines = _store.chart_lines(curve.steps, list(reductions.values()), points)
    last = curve.tensor._describe(int(curve.steps[-1]), curve.mode, curve.worker)
    others = {
        "shape": last.shape,
        "dtype": last.dtype,
        "saved": len(curve.steps),
        "thinned": len(curve.steps) > points,
        "nonfinite": _spread_out(curve.steps[curve.nonfinite], points),
        "histograms": curve.histograms,
    }
    curves = json_object(dict(zip(reductions, lines, strict=True)))
    return f'{{"curves":{curves},{as_json(others)[1:]}'


def with_histograms(curve: Saved, points: int, wanted_step: int | None = None) -> Saved:
    count = min(points // _POINTS_PER_HISTOGRAM, _MOST_HISTOGRAMS)
    rows = _histogram_rows(curve, count)
    if wanted_step is not None:
        rows = sorted({*rows, max(int(np.searchsorted(curve.steps, wanted_step, "right")) - 1, 0)})
    return curve if curve.is_scalar else replace(curve, histograms=_histograms(curve, rows))


def _histogram_rows(curve: Saved, count: int) -> list[int]:
    """Choose evenly spread rows, the peak, and the first NaN or Inf with the row before it."""
    rows = set(np.linspace(0, len(curve.steps) - 1, count).round().astype(int).tolist())
    rows.add(int(curve.or_zero("abs_max").argmax()))
    first_bad = int(curve.nonfinite.argmax())
    return sorted(rows | {first_bad, max(first_bad - 1, 0)})


def _histograms(curve: Saved, rows: list[int]) -> list[Json]:
    found = []
    for row in rows:
        step = int(curve.steps[row])
        try:
            edges, counts = curve.tensor.histogram(step, curve.mode, curve.worker)
        except NotFoundError:
            continue
        except DamagedValueError as damage:
            warn(str(damage))
            continue
        if len(counts):
            found.append({"step": step, "edges": as_text(edges, 8), "counts": counts.tolist()})
    return found
