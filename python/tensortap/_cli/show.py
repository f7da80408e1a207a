"""The command `show`. `overview.py` prints the tables of a whole run."""

from __future__ import annotations

import argparse
import contextlib

import numpy as np

from tensortap._arguments import as_mode
from tensortap._cli.filters import unknown
from tensortap._cli.overview import all_columns, is_within, read_rows, show_run, sort_rows
from tensortap._cli.terminal import cell, paragraph, print_json, table
from tensortap._errors import ArgumentError, NotFoundError
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._text import counted

_MOST_ROWS = 20


def show(options: argparse.Namespace) -> int:
    trial, name = Trial(options.run), options.tensor
    if options.worker not in (None, "all", *trial.workers()):
        raise NotFoundError(
            f"the run has no worker {options.worker!r}. It has {', '.join(trial.workers())}."
        )
    if name is None or not trial.has_tensor(name):
        names = trial.tensor_names()
        if name is not None and not any(is_within(trial.tensor(one), name) for one in names):
            layers = {trial.tensor(one).layer or one for one in names}
            raise unknown("tensor", name, sorted({*names, *layers}))
        show_run(trial, options, name)
        return 0
    if options.regex or options.collection or options.depth:
        raise ArgumentError("name one tensor, or choose several with a filter, but not both.")
    tensor = trial.tensor(name)
    mode = as_mode(options.mode) if options.mode else modes(tensor._reader.default_mode())
    if options.step is None:
        _show_steps(trial, tensor, mode, options)
    else:
        _show_step(tensor, mode, options)
    return 0


def _title(tensor: Tensor) -> str:
    return f"{tensor.name}: {tensor._role()}"


def _notable_steps(trial: Trial, tensor: Tensor, mode: modes, worker: str | None) -> list[int]:
    """Choose the ends, the first NaN or Inf, the spikes, and each other stretch's oddest step."""
    columns = ["value", "abs_max", "max", "min", "mean", "std", "l2"]
    query = trial._query([tensor.name], mode, worker=worker, computes_from_raw=True)
    curves = query.table()._load([*columns, "isnan", "isinf"])
    steps = curves.steps
    if len(steps) <= _MOST_ROWS:
        return steps
    values = np.vstack([curves[name] for name in columns])
    is_bad = (curves["isnan"][0] > 0) | (np.diff(curves["isinf"][0], prepend=0) > 0)
    values, oddness = np.nan_to_num(values, posinf=0, neginf=0), np.zeros(len(steps))
    noise = np.median(np.abs(np.diff(values)), axis=1) + 1e-6 * np.abs(values).max(axis=1) + 1e-300
    for stretch in np.array_split(np.arange(len(steps)), min(len(steps) // 5, 200)):
        own = values[:, stretch]
        oddness[stretch] = (np.abs(own.T - np.median(own, axis=1)) / noise).max(axis=1)
    oddness[is_bad & ~np.roll(is_bad, 1)] = np.inf
    # A spike may last some steps, of which the peak is enough.
    is_peak = (oddness >= np.roll(oddness, 1)) & (oddness > np.roll(oddness, -1)) & (oddness > 10)
    peaks = [i for i in np.argsort(-oddness, kind="stable").tolist() if is_peak[i]]
    chosen = {0, len(steps) - 1, *peaks[: _MOST_ROWS // 2]}
    others = np.setdiff1d(np.arange(len(steps)), list(chosen))
    for stretch in np.array_split(others, _MOST_ROWS - len(chosen)):
        chosen.add(int(stretch[oddness[stretch].argmax()]))
    return [steps[i] for i in sorted(chosen)]


def _show_steps(trial: Trial, tensor: Tensor, mode: modes, options: argparse.Namespace) -> None:
    shown = steps = tensor.steps(mode)
    if not steps:
        raise NotFoundError(f"{tensor.name!r} has no {mode.name.lower()} step. Leave out --mode.")
    if len(steps) > _MOST_ROWS and not (options.all or options.json or options.sort or options.top):
        shown = _notable_steps(trial, tensor, mode, options.worker)
    places = [(tensor, step) for step in shown]
    rows = [{"step": at, **numbers} for _, at, numbers in read_rows(places, mode, options.worker)]
    most = options.top or (None if options.all or options.json else _MOST_ROWS)
    rows = sort_rows(rows, options.sort)[:most]
    if options.json:
        print_json({"name": tensor.name, "mode": mode, "steps": rows})
        return
    shapes = {row["shape"] for row in rows}
    columns = all_columns(rows)
    title = f"{_title(tensor)}, {counted(len(steps), f'{mode.name.lower()} step')}"
    if len(shapes) == 1:
        columns.remove("shape")
        title += "" if None in shapes else f", shape {cell(*shapes)}"
    paragraph(title, fits=True)
    print()
    table(rows, columns, fits=True, keeps=[options.sort, "isnan", "isinf"])
    if len(rows) < len(steps):
        print(f"\n{len(rows)} of {len(steps):,} steps. --all shows every one.")


def _show_step(tensor: Tensor, mode: modes, options: argparse.Namespace) -> None:
    place = options.step, mode, options.worker
    shape, dtype, is_raw, _ = tensor._describe(*place)
    numbers = tensor.reduction_values(*place)
    value = tensor.value(*place) if is_raw and options.worker != "all" else None
    histogram = None
    with contextlib.suppress(NotFoundError):
        edges, counts = tensor.histogram(*place)
        histogram = {"edges": edges.tolist(), "counts": counts.tolist()}
    if options.json:
        about = {"name": tensor.name, "mode": mode, "step": options.step, "shape": shape}
        data = {"histogram": histogram, "value": None if value is None else value.tolist()}
        print_json({**about, "dtype": dtype, **numbers, **data})
        return
    paragraph(f"{_title(tensor)} at {mode.name.lower()} step {options.step}, {cell(shape)} {dtype}")
    if value is None or value.size != 1:
        print()
        table([numbers], list(numbers))
        if histogram and histogram["counts"]:
            print()
            _print_histogram(histogram["edges"], histogram["counts"])
    if value is not None:
        print(f"\n{np.array2string(value, precision=4, threshold=200, max_line_width=100)}")


def _print_histogram(edges: list[float], counts: list[int]) -> None:
    merged = -(-len(counts) // _MOST_ROWS)
    starts = range(0, len(counts), merged)
    sums = [sum(counts[start : start + merged]) for start in starts]
    rows = [
        {
            "from": edges[start],
            "to": edges[min(start + merged, len(counts))],
            "count": count,
            "": "#" * -(-40 * count // max(sums)),
        }
        for start, count in zip(starts, sums, strict=True)
    ]
    table(rows, ["from", "to", "count", ""])
