"""tensortap export"""

from __future__ import annotations

import argparse
from pathlib import Path

from tensortap import _arguments as check
from tensortap._cli.options import RUN_HELP, add_filters, chosen_names, default_output, output_file
from tensortap._cli.terminal import Progress, paragraph, print_json
from tensortap._errors import ArgumentError, NotFoundError
from tensortap._modes import as_mode
from tensortap._query.trial import Trial

SUMMARY = "Write a run as TensorBoard events, CSV, Parquet or npz"

# What each format holds, and its default name within the run's folder.
_FORMATS = {
    "tensorboard": ("TensorBoard events", "tensorboard"),
    "csv": ("a row for each tensor and step", "export.csv"),
    "parquet": ("the same table as Parquet", "export.parquet"),
    "npz": ("each tensor's curves and raw values", "export.npz"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", help=RUN_HELP)
    for name, (holds, default) in _FORMATS.items():
        parser.add_argument(
            f"--{name}",
            nargs="?",
            const=True,
            metavar="FOLDER" if name == "tensorboard" else "FILE",
            help=f"{holds}; default: RUN/{default}",
        )
    add_filters(parser)
    parser.add_argument("--force", action="store_true", help="replace a FILE that exists")


def execute(options: argparse.Namespace) -> int:
    given = {name: value for name in _FORMATS if (value := getattr(options, name)) is not None}
    if not given:
        raise ArgumentError("choose a format: --tensorboard, --csv, --parquet or --npz.")
    run, last = options.run, [name for name, value in given.items() if value is not True]
    if run is None and len(last) == 1:  # In `export --csv RUN`, the option took the run.
        run, given[last[0]] = given[last[0]], True
    if run is None:
        raise ArgumentError("name the run first: tensortap export RUN --csv FILE")
    if "tensorboard" in given and (options.regex or options.collection or options.mode):
        raise ArgumentError("--tensorboard writes the whole run. Leave out the filters.")

    trial = Trial(run)
    paths = {
        name: _target(
            name, default_output(trial, _FORMATS[name][1]) if to is True else to, options.force
        )
        for name, to in given.items()
    }
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise ArgumentError("two formats name the same file. Give each its own.")
    tensors = [trial.tensor(name) for name in chosen_names(trial, options)]
    if not tensors:
        raise NotFoundError("the run has saved no tensor, so there is nothing to export.")

    from tensortap._reporters import export as _export
    from tensortap._reporters import tensorboard as _tensorboard

    for name, path in paths.items():
        with Progress(f"writing {name}") as progress:
            if name == "tensorboard":
                _tensorboard.export_tensorboard(trial, path, progress)
            else:
                _export.write(name, path, tensors, as_mode(options.mode or "global"), progress)
        if not options.json and (path.is_file() or path.is_dir()):  # Not into a piped CSV.
            paragraph(f"Wrote {path}")
    if options.json:
        print_json({"written": [str(path) for path in paths.values()]})
    return 0


def _target(name: str, given: str, force: bool) -> Path:
    if name != "tensorboard":
        return output_file(given, force)
    folder = check.path("the output", given)
    if folder.exists() and not folder.is_dir():
        raise ArgumentError(f"{str(folder)!r} is a file. --tensorboard takes a folder.")
    return folder
