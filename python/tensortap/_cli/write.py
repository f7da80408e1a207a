"""The commands `report` and `export`, which write a run to files."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from tensortap import _arguments as check
from tensortap import _store
from tensortap._arguments import Location, Url, as_mode
from tensortap._bucket.client import Bucket
from tensortap._cli.filters import chosen_names, parse_names
from tensortap._cli.terminal import Progress, paragraph, print_json
from tensortap._errors import ArgumentError, NotFoundError, RunExistsError
from tensortap._query.trial import Trial
from tensortap._reporters import dataset_files
from tensortap._reporters.export import export_table, export_tensorboard

_DEFAULT_NAMES = {
    "tensorboard": "tensorboard",
    "csv": "export.csv",
    "parquet": "export.parquet",
    "dataset": "dataset",
    "npz": "export.npz",
}


def report(options: argparse.Namespace) -> int:
    _store.use_one_heap()
    trial, *others = map(Trial, options.runs)
    if options.output is None:
        path = _output_file(_default_output(trial, "report.html"), force=True)
    else:
        path = _output_file(options.output, options.force)
    from tensortap._reporters.report import write_report  # `export` need not load the rules.

    with Progress("writing the report") as progress:
        write_report(trial, path, progress, others, parse_names(options.names))
    if options.json:
        print_json({"written": [str(path)]})
    else:
        paragraph(f"Wrote {path}")
    return 0


def export(options: argparse.Namespace) -> int:
    given = {name: to for name in _DEFAULT_NAMES if (to := getattr(options, name)) is not None}
    if not given:
        raise ArgumentError("choose a format: --tensorboard, --csv, --parquet, --dataset or --npz.")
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
            name, _default_output(trial, _DEFAULT_NAMES[name]) if to is True else to, options.force
        )
        for name, to in given.items()
    }
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise ArgumentError("two formats name the same file. Give each its own.")
    if not (names := chosen_names(trial, options)):
        raise NotFoundError("the run has saved no tensor, so there is nothing to export.")

    for name, path in paths.items():
        with Progress(f"writing {name}") as progress:
            if name == "tensorboard":
                export_tensorboard(trial, check.path("--tensorboard", path), progress)
            else:
                export_table(name, path, trial, names, as_mode(options.mode or "global"), progress)
        # Print nothing if the output is a pipe.
        if not options.json and (isinstance(path, Url) or path.is_file() or path.is_dir()):
            paragraph(f"Wrote {path}")
    if options.json:
        print_json({"written": [str(path) for path in paths.values()]})
    return 0


def _target(name: str, given: str, force: bool) -> Location:
    if name not in ("tensorboard", "dataset"):
        return _output_file(given, force)
    folder = (check.path if name == "tensorboard" else check.location)(f"--{name}", given)
    if isinstance(folder, Path) and folder.exists() and not folder.is_dir():
        raise ArgumentError(f"{str(folder)!r} is a file. --{name} takes a folder.")
    if name == "dataset" and dataset_files(folder) and not force:
        raise RunExistsError(
            f"{str(folder)!r} holds a dataset. Name another folder, or add --force."
        )
    return folder


def _default_output(trial: Trial, name: str) -> str:
    """Use the run's folder. Leave a bucket, and a folder that smdebug wrote, as they are."""
    if isinstance(trial.path, Url):
        return f"{trial.path.name}-{name}"
    if trial._run.smdebug_collections() is None:
        return str(trial.path / name)
    run = trial.path.resolve()
    folder = run.parent if Path.cwd().resolve().is_relative_to(run) else Path()
    return str(folder / f"{run.name}-{name}")


def _output_file(given: str, force: bool) -> Location:
    """Check the output's path before the slow work starts."""
    path = check.location("the output", given)
    if re.search(r"\.tensortap[^.]*(\.\d+-\d+)?$", path.name):
        raise ArgumentError(f"{str(path)!r} is named like a file of a run. Choose another name.")
    if isinstance(path, Url):
        if given.rstrip().endswith("/") or Bucket(path).list(path):
            raise ArgumentError(f"{str(path)!r} is a folder. Name a file.")
        if not force and Bucket(path).read(path, 0, 1) is not None:
            raise RunExistsError(f"{str(path)!r} exists. Name another file, or add --force.")
        return path
    if path.is_dir():
        raise ArgumentError(f"{str(path)!r} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise NotFoundError(f"there is no folder {str(path.parent)!r}. Make it first.")
    if path.exists() and not force:
        raise RunExistsError(f"{str(path)!r} exists. Name another file, or add --force.")
    return path
