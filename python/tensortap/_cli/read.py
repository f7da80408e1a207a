"""The commands `ls` and `show`, which print what a run holds."""

from __future__ import annotations

import argparse
import bisect
import contextlib
from typing import Any

from tensortap import _store
from tensortap._arguments import as_mode
from tensortap._cli.terminal import Progress, cell, paragraph, print_json, table
from tensortap._errors import ArgumentError, DamagedValueError, NotFoundError, warn
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._text import abridged, counted

_STATES = {"finished": "finished", "live": "still running", "dead": "ended without closing"}
_MOST_ROWS = 20
_OVERVIEW = ["shape", "value", "mean", "std", "min", "max", "zeros", "isnan", "isinf"]


def ls(options: argparse.Namespace) -> int:
    trial = Trial(options.run)
    names = chosen_names(trial, options)
    counted_in, cursor = as_mode(options.mode or "global"), trial._run.cursor()
    # This is a table without its Python side, which would import NumPy.
    counts = _store.Table(
        trial._run, names, counted_in.value, None, False, True, None, cursor
    ).counts()
    rows = []
    with Progress("listing") as progress:
        for name, (count, first) in zip(names, counts, strict=True):
            rows.append(_describe(trial.tensor(name), count, first, counted_in))
            progress(len(rows), len(names))
    state, workers, collections = trial._run.state(), trial.workers(), list(trial.collections())
    steps = {mode.name.lower(): _span(trial.steps(mode)) for mode in trial._saved_modes()}
    if options.json:
        run = {"state": state, "workers": workers, "steps": steps, "collections": collections}
        print_json({"path": str(trial.path), **run, "tensors": rows})
        return 0

    paragraph(
        f"{trial.path}: {_STATES[state]}, {counted(len(rows), 'tensor')}, {abridged(workers)}"
    )
    for mode, span in steps.items():
        print(f"{mode}: {counted(span['saved'], 'saved step')}, {span['first']} to {span['last']}")
    if rows:
        paragraph(f"collections: {', '.join(collections)}")
        print()
        shown = [{**row, "class": row["layer_class"]} for row in rows]
        table(shown, ["name", "kind", "class", "shape", "dtype", "steps", "saved"])
    return 0


def _span(steps: list[int]) -> dict[str, int]:
    return {"saved": len(steps), "first": steps[0], "last": steps[-1]}


def _describe(tensor: Tensor, count: int, first_step: int, mode: modes) -> dict[str, Any]:
    row = {
        "name": tensor.name,
        "kind": tensor.kind,
        "layer": tensor.layer,
        "layer_class": tensor.layer_class,
        "call": tensor.call,
        "collections": tensor._collections,
        "steps": count,
    }
    if count:
        with contextlib.suppress(DamagedValueError):
            shape, dtype, is_raw, _ = tensor._describe(first_step, mode, None)
            return {**row, "shape": shape, "dtype": dtype, "saved": "raw" if is_raw else "summary"}
    return {**row, "shape": None, "dtype": None, "saved": "damaged"}


def show(options: argparse.Namespace) -> int:
    trial = Trial(options.run)
    if options.worker not in (None, "all", *trial.workers()):
        raise NotFoundError(
            f"the run has no worker {options.worker!r}. It has {', '.join(trial.workers())}."
        )
    if options.tensor is None:
        _show_run(trial, options)
        return 0
    if options.regex or options.collection:
        raise ArgumentError("name one tensor, or choose several with a filter, but not both.")
    if not trial.has_tensor(options.tensor):
        raise _unknown("tensor", options.tensor, trial.tensor_names())
    tensor = trial.tensor(options.tensor)
    mode = as_mode(options.mode) if options.mode else modes(tensor._reader.default_mode())
    if options.step is None:
        _show_steps(tensor, mode, options)
    else:
        _show_step(tensor, mode, options)
    return 0


def _numbers(tensor: Tensor, step: int, mode: modes, worker: str | None) -> dict[str, Any]:
    shape, _, is_raw, _ = tensor._describe(step, mode, worker)
    if is_raw and worker != "all" and all(length == 1 for length in shape or ()):
        return {"shape": shape, "value": tensor.value(step, mode, worker).item()}
    return {"shape": shape, **tensor.reduction_values(step, mode, worker)}


def _rows(
    places: list[tuple[Tensor, int]], mode: modes, worker: str | None
) -> list[tuple[Tensor, int, dict[str, Any]]]:
    rows = []
    with Progress("reading") as progress:
        for done, (tensor, step) in enumerate(places, 1):
            try:
                rows.append((tensor, step, _numbers(tensor, step, mode, worker)))
            except DamagedValueError as error:
                warn(str(error))
            except NotFoundError:
                pass  # Only another worker saved it.
            progress(done, len(places))
    return rows


def _title(tensor: Tensor) -> str:
    owner = f" of {tensor.layer}" if tensor.layer else ""
    owner += f" ({tensor.layer_class})" if tensor.layer_class else ""
    return f"{tensor.name}: {tensor.kind.replace('_', ' ')}{owner}"


def _show_run(trial: Trial, options: argparse.Namespace) -> None:
    mode = as_mode(options.mode) if options.mode else trial._default_mode()
    label, step = mode.name.lower(), options.step
    if not (saved := trial.steps(mode)):
        raise NotFoundError(f"the run has saved no {label} step. `tensortap ls` shows what it has.")
    if step is None:
        # Scalars are saved at every step, so look for the last step that also saved the layers.
        tensors = [trial.tensor(name) for name in chosen_names(trial, options, mode)]
        step = ([t for t in tensors if t.layer] or tensors)[0].steps(mode)[-1]
    elif step not in saved:
        after = bisect.bisect(saved, step)
        nearest = " and ".join(map(str, saved[max(after - 1, 0) : after + 1]))
        raise NotFoundError(f"nothing was saved at {label} step {step}. Nearest: {nearest}.")
    places = [(trial.tensor(name), step) for name in chosen_names(trial, options, mode, step)]
    rows = [{"name": t.name, **numbers} for t, _, numbers in _rows(places, mode, options.worker)]
    if options.json:
        print_json({"mode": mode, "step": step, "tensors": rows})
        return
    paragraph(f"{trial.path} at {label} step {step}")
    print()
    has_usual = any("mean" in row for row in rows)
    table(rows, ["name", *_OVERVIEW] if has_usual else _all_columns(rows))


def _all_columns(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _show_steps(tensor: Tensor, mode: modes, options: argparse.Namespace) -> None:
    shown = steps = tensor.steps(mode)
    if not steps:
        raise NotFoundError(f"{tensor.name!r} has no {mode.name.lower()} step. Leave out --mode.")
    if len(steps) > _MOST_ROWS and not (options.all or options.json):
        shown = [steps[i * (len(steps) - 1) // (_MOST_ROWS - 1)] for i in range(_MOST_ROWS)]
    places = [(tensor, step) for step in shown]
    rows = [{"step": step, **numbers} for _, step, numbers in _rows(places, mode, options.worker)]
    if options.json:
        print_json({"name": tensor.name, "mode": mode, "steps": rows})
        return
    shapes = {row["shape"] for row in rows}
    columns = _all_columns(rows)
    title = f"{_title(tensor)}, {counted(len(steps), f'{mode.name.lower()} step')}"
    if len(shapes) == 1:
        columns.remove("shape")
        title += "" if None in shapes else f", shape {cell(*shapes)}"
    paragraph(title)
    print()
    table(rows, columns)
    if len(shown) < len(steps):
        print(f"\n{len(shown)} of {len(steps):,} steps. --all shows every one.")


def _show_step(tensor: Tensor, mode: modes, options: argparse.Namespace) -> None:
    import numpy as np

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


def chosen_names(
    trial: Trial, options: argparse.Namespace, mode: modes | None = None, step: int | None = None
) -> list[str]:
    """Return the names that pass the filters. It is an error if the filters leave none."""
    try:
        names = trial.tensor_names(
            step=step, mode=mode or options.mode, regex=options.regex, collection=options.collection
        )
    except NotFoundError:
        if options.collection is None:
            raise
        raise _unknown("collection", options.collection, list(trial.collections())) from None
    given = [
        f"--{name} {value}"
        for name in ("regex", "collection", "mode")
        if (value := getattr(options, name))
    ]
    if given and not names:
        raise NotFoundError(
            f"no tensor{'' if step is None else f' of step {step}'} matches {' '.join(given)}."
            " `tensortap ls` with no filter lists them all."
        )
    return names


def _unknown(what: str, name: str, known: list[str]) -> NotFoundError:
    """The reader's own error recommends a Python method, but this user needs a command."""
    hint = _store.suggestion(name, known)
    return NotFoundError(f"the run has no {what} {name!r}.{hint} `tensortap ls` lists them all.")
