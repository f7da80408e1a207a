"""Prints the layers of a run, or many of its tensors, at one step."""

from __future__ import annotations

import argparse
import bisect
import math
import sys
from collections import defaultdict
from typing import Any

from tensortap import _store
from tensortap._arguments import as_mode
from tensortap._cli.filters import chosen_names
from tensortap._cli.terminal import Progress, paragraph, print_json, screen, table
from tensortap._errors import DamagedValueError, NotFoundError, warn
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._text import counted, printable

Row = dict[str, Any]

_OF_TENSORS = ["shape", "value", "mean", "std", "min", "max", "zeros", "isnan", "isinf"]
_OF_LAYERS = ["class", "shape", "mean", "std", "max", "zeros"]
_GRADIENT, _BAD = "gradient l2", "NaN or Inf"
_FEWEST_ROWS = 40  # A short terminal scrolls, since a table of a few rows says little.


def _numbers(tensor: Tensor, step: int, mode: modes, worker: str | None) -> dict[str, Any]:
    shape, _, is_raw, _ = tensor._describe(step, mode, worker)
    if is_raw and worker != "all" and all(length == 1 for length in shape or ()):
        return {"shape": shape, "value": tensor.value(step, mode, worker).item()}
    return {"shape": shape, **tensor.reduction_values(step, mode, worker)}


def read_rows(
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


def all_columns(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def sort_rows(rows: list[Row], column: str | None) -> list[Row]:
    """Put NaN first, then the largest numbers, and last the rows that lack the column."""
    if column is None:
        return rows
    known = [c for c in all_columns(rows) if any(isinstance(r.get(c), int | float) for r in rows)]
    if column not in known:
        raise NotFoundError(
            f"cannot sort by {column!r}.{_store.suggestion(column, known)}"
            f" These rows have {', '.join(known) or 'no numbers'}."
        )

    def rank(row: Row) -> float:
        value = row.get(column)
        if not isinstance(value, int | float):
            return math.inf
        return -math.inf if math.isnan(value) else -value

    return sorted(rows, key=rank)


def is_within(tensor: Tensor, path: str) -> bool:
    return f"{tensor.layer}.".startswith(f"{path}.") and tensor.layer is not None


def show_run(trial: Trial, options: argparse.Namespace, path: str | None) -> None:
    mode = as_mode(options.mode) if options.mode else trial._default_mode()
    step = _choose_step(trial, options, mode)
    tensors = [trial.tensor(name) for name in chosen_names(trial, options, mode, step)]
    places = [(one, step) for one in tensors if path is None or is_within(one, path)]
    numbers = {one: own for one, _, own in read_rows(places, mode, options.worker)}
    rows = [{"name": one.name, **own} for one, own in numbers.items()]
    has_filter = options.regex or options.collection
    # A program that reads the rows of a filter needs them all.
    shows_all = options.all or (has_filter and not sys.stdout.isatty())
    most = math.inf if shows_all else max(screen().lines - 7, _FEWEST_ROWS)
    layers = [] if has_filter and not options.depth else _layer_rows(numbers)
    depth = options.depth
    if depth is None and not (options.sort or options.top or options.json):
        depth = _deepest_that_fits(layers, most)
    sort = _GRADIENT if options.sort == "gradient" else options.sort
    shown = sort_rows(_folded(layers, depth) or rows, sort)[: options.top]
    if options.json:
        listed = {"tensors": rows, "layers": shown} if layers else {"tensors": shown}
        print_json({"mode": mode, "step": step, **listed})
        return

    title = [printable(str(trial.path)), f"at {mode.name.lower()} step {step}"]
    print(*title, sep=" " if len(" ".join(title)) <= screen().columns else "\n")
    print()
    count = options.top or min(most, len(shown))
    (_print_layers if layers else _print_tensors)(shown[: int(count)], sort)
    notes = []
    if count < len(shown):
        notes.append(f"{count} of {len(shown):,} rows; --all shows every one.")
    if depth and not options.depth and len(shown) < len(layers):
        notes.append(
            f"{len(layers):,} layers are folded to depth {depth}. Name a module to look inside it,"
            " or pass --sort abs_max, --depth N or --all."
        )
    of_calls = ("output", "activation_gradient")
    others = [row for one, row in zip(numbers, rows, strict=True) if one.kind not in of_calls]
    if layers and others and not (options.sort or options.top):
        if len(shown) + len(others) + 2 <= most:
            print()
            _print_tensors(others, None)
        else:
            notes.append(
                f"--collection or --regex shows the {counted(len(others), 'other tensor')}."
            )
    if notes:
        print()
        for note in notes:
            paragraph(note, fits=True)


def _choose_step(trial: Trial, options: argparse.Namespace, mode: modes) -> int:
    label, step = mode.name.lower(), options.step
    if not (saved := trial.steps(mode)):
        raise NotFoundError(f"the run has saved no {label} step. `tensortap ls` shows what it has.")
    if step is None:
        # Scalars are saved at every step, so look for the last step that also saved the layers.
        tensors = [trial.tensor(name) for name in chosen_names(trial, options, mode)]
        of_layers = [one for one in tensors if one.layer and not one._is_loss] or tensors
        outputs = [one for one in of_layers if one.kind == "output"]
        return (outputs or of_layers)[0].steps(mode)[-1]
    if step not in saved:
        after = bisect.bisect(saved, step)
        nearest = " and ".join(map(str, saved[max(after - 1, 0) : after + 1]))
        raise NotFoundError(f"nothing was saved at {label} step {step}. Nearest: {nearest}.")
    return int(step)


def _layer_rows(numbers: dict[Tensor, Row]) -> list[Row]:
    """Return a row for each call of a layer, which describes its first output."""
    by_name = {one.name: own for one, own in numbers.items()}
    rows: dict[tuple[str, int | None], Row] = {}
    for one, own in numbers.items():
        if one.kind != "output" or one.layer is None or one._is_loss or one.call is None:
            continue
        gradient = by_name.get(f"gradient/{one.name}", {})
        about = {"layer": one.layer, "call": one.call, "class": one.layer_class}
        row = rows.setdefault(
            (one.layer, one.call), {**about, **own, _GRADIENT: gradient.get("l2")}
        )
        # A later output often holds a mask's Inf.
        bad = own.get("isnan", 0) + (own.get("isinf", 0) if _BAD not in row else 0)
        row[_BAD] = row.get(_BAD, 0) + bad + gradient.get("isnan", 0) + gradient.get("isinf", 0)
    return list(rows.values())


def _folded(layers: list[Row], depth: int | None) -> list[Row]:
    """Show a module's own output for all below it, or else their last one, but count their NaN."""
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in layers:
        groups[".".join(row["layer"].split(".")[:depth])].append(row)
    folded = {}
    for path, members in groups.items():
        inner = [row for row in members if row["layer"] != path]
        for row in [row for row in members if row["layer"] == path] or members[-1:]:
            bad = max([row[_BAD], *(one[_BAD] for one in inner)])
            is_own = row["layer"] == path
            about = {} if is_own else {"layer": path, "call": 0, "class": None}
            folded[id(row)] = {**row, **about, _BAD: bad}
    return [folded[id(row)] for row in layers if id(row) in folded]


def _deepest_that_fits(layers: list[Row], most: float) -> int:
    deepest = max((row["layer"].count(".") + 1 for row in layers), default=1)
    return next((d for d in range(deepest, 0, -1) if len(_folded(layers, d)) <= most), 1)


def _print_layers(rows: list[Row], sort: str | None) -> None:
    has_bad = any(row[_BAD] for row in rows)
    lines = [
        {
            **row,
            "layer": row["layer"] + (f" (call {row['call']})" if row["call"] else ""),
            "zeros": _share_of_zeros(row) if sort != "zeros" else row.get("zeros"),
        }
        for row in rows
    ]
    numbers = _OF_LAYERS if any("mean" in row for row in rows) else all_columns(rows)[2:-2]
    columns = ["layer", *numbers, sort or "layer", _GRADIENT, *[_BAD] * has_bad]
    table(
        lines,
        list(dict.fromkeys(columns)),
        fits=True,
        keeps=[sort, _BAD, "std", _GRADIENT, "max", "mean"],
    )


def _share_of_zeros(row: Row) -> str | None:
    count = math.prod(row["shape"] or [0])
    return f"{row['zeros'] / count:4.0%}" if count and "zeros" in row else None


def _print_tensors(rows: list[Row], sort: str | None) -> None:
    usual = _OF_TENSORS if any("mean" in row for row in rows) else all_columns(rows)
    columns = list(dict.fromkeys(["name", *usual, sort or "name"]))
    table(rows, columns, fits=True, keeps=[sort, "value", "isnan", "isinf"])
