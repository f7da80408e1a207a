"""tensortap ls"""

from __future__ import annotations

import argparse
from typing import Any

from tensortap._cli.options import RUN_HELP, add_filters, chosen_names
from tensortap._cli.terminal import Progress, paragraph, print_json, table
from tensortap._errors import StorageError
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._text import counted, some

SUMMARY = "List a run's tensors in execution order"

_STATES = {"finished": "finished", "live": "still running", "dead": "ended without closing"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help=RUN_HELP)
    add_filters(parser)


def execute(options: argparse.Namespace) -> int:
    trial = Trial(options.run)
    names = chosen_names(trial, options)
    rows = []
    with Progress("listing") as progress:
        for name in names:
            rows.append(_describe(trial.tensor(name), options.mode))
            progress(len(rows), len(names))
    state, workers, collections = trial._run.state(), trial.workers(), list(trial.collections())
    steps = {mode.name.lower(): _span(trial.steps(mode)) for mode in trial._saved_modes()}
    if options.json:
        run = {"state": state, "workers": workers, "steps": steps, "collections": collections}
        print_json({"path": str(trial.path), **run, "tensors": rows})
        return 0

    paragraph(f"{trial.path}: {_STATES[state]}, {counted(len(rows), 'tensor')}, {some(workers)}")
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


def _describe(tensor: Tensor, mode: str | None) -> dict[str, Any]:
    counted_in = mode or modes.GLOBAL
    steps = tensor.steps(counted_in)
    row = {
        "name": tensor.name,
        "kind": tensor.kind,
        "layer": tensor.layer,
        "layer_class": tensor.layer_class,
        "call": tensor.call,
        "collections": tensor._collections,
        "steps": len(steps),
    }
    try:
        place = steps[0], counted_in, None
        shape, dtype = tensor._known_shape(*place), tensor.dtype(*place)
        saved = "raw" if tensor._is_raw(*place) else "summary"
    except (StorageError, IndexError):
        return {**row, "shape": None, "dtype": None, "saved": "damaged"}
    return {**row, "shape": shape, "dtype": dtype, "saved": saved}
