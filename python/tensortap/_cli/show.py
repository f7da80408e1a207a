"""tensortap show"""

from __future__ import annotations

import argparse
import bisect
import contextlib
from typing import Any

from tensortap._cli.options import RUN_HELP, add_filters, chosen_names
from tensortap._cli.terminal import Progress, cell, paragraph, print_json, table
from tensortap._errors import ArgumentError, NotFoundError, StorageError, warn
from tensortap._modes import as_mode, modes
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._text import counted

SUMMARY = "Show one tensor over its steps, or all tensors at one step"

_MOST_ROWS = 20
_OVERVIEW = ["shape", "value", "mean", "std", "min", "max", "zeros", "isnan", "isinf"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help=RUN_HELP)
    parser.add_argument("tensor", nargs="?", help="its name; without one, all tensors")
    parser.add_argument("--step", type=int, help="this step; of one tensor, with its histogram")
    add_filters(parser)
    parser.add_argument("--worker", help='such as worker_1, or "all" to merge them')
    parser.add_argument("--all", action="store_true", help=f"every step, not {_MOST_ROWS} of them")


def execute(options: argparse.Namespace) -> int:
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
    tensor = trial.tensor(options.tensor)
    mode = as_mode(options.mode) if options.mode else modes(tensor._reader.default_mode())
    if options.step is None:
        _show_steps(tensor, mode, options)
    else:
        _show_step(tensor, mode, options)
    return 0


def _numbers(tensor: Tensor, step: int, mode: modes, worker: str | None) -> dict[str, Any]:
    numbers: dict[str, Any] = {"shape": tensor._known_shape(step, mode, worker)}
    is_single = all(length == 1 for length in numbers["shape"] or ())
    if is_single and worker != "all" and tensor._is_raw(step, mode, worker):
        return {**numbers, "value": tensor.value(step, mode, worker).item()}
    return {**numbers, **tensor.reduction_values(step, mode, worker)}


def _rows(
    places: list[tuple[Tensor, int]], mode: modes, worker: str | None
) -> list[tuple[Tensor, int, dict[str, Any]]]:
    rows = []
    with Progress("reading") as progress:
        for done, (tensor, step) in enumerate(places, 1):
            try:
                rows.append((tensor, step, _numbers(tensor, step, mode, worker)))
            except StorageError as error:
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
        # Scalars are saved at every step, so the very last one seldom has the layers.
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
    shape, dtype = tensor._known_shape(*place), tensor.dtype(*place)
    numbers = tensor.reduction_values(*place)
    is_raw = options.worker != "all" and tensor._is_raw(*place)
    value = tensor.value(*place) if is_raw else None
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
            _draw(histogram["edges"], histogram["counts"])
    if value is not None:
        print(f"\n{np.array2string(value, precision=4, threshold=200, max_line_width=100)}")


def _draw(edges: list[float], counts: list[int]) -> None:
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
