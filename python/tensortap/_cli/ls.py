"""The command `ls`."""

from __future__ import annotations

import argparse
import contextlib
from typing import Any

from tensortap import _store
from tensortap._arguments import as_mode
from tensortap._cli.filters import chosen_names
from tensortap._cli.terminal import Progress, paragraph, print_json, table
from tensortap._errors import DamagedValueError
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._text import abridged, counted

_STATES = {"finished": "finished", "live": "still running", "dead": "ended without closing"}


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
