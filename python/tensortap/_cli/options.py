"""Arguments that several commands take."""

from __future__ import annotations

import argparse
from pathlib import Path

from tensortap import _arguments as check
from tensortap._errors import ArgumentError, NotFoundError, RunExistsError
from tensortap._modes import modes
from tensortap._query.trial import Trial

RUN_HELP = "the folder that the run was recorded to"


def add_filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--regex", help="only tensors with this pattern in their name")
    parser.add_argument("--collection", metavar="NAME", help="only tensors of this collection")
    parser.add_argument(
        "--mode",
        type=str.lower,
        choices=[mode.name.lower() for mode in modes],
        help="only this mode; global is all steps, as they ran",
    )


def chosen_names(
    trial: Trial, options: argparse.Namespace, mode: modes | None = None, step: int | None = None
) -> list[str]:
    """The tensors that pass the filters. That none does is an error."""
    names = trial.tensor_names(
        step=step, mode=mode or options.mode, regex=options.regex, collection=options.collection
    )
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


def default_output(trial: Trial, name: str) -> str:
    """In the run's folder. That of smdebug is left as it is, so then in the working one."""
    if trial._run.smdebug_collections() is None:
        return str(trial.path / name)
    run = trial.path.resolve()
    folder = run.parent if Path.cwd().resolve().is_relative_to(run) else Path()
    return str(folder / f"{run.name}-{name}")


def output_file(given: str, force: bool) -> Path:
    """Checked before the work starts."""
    path = check.path("the output", given)
    if path.is_dir():
        raise ArgumentError(f"{str(path)!r} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise NotFoundError(f"there is no folder {str(path.parent)!r}. Make it first.")
    if path.suffix.startswith(".tensortap"):
        raise ArgumentError(f"{str(path)!r} is named like a file of a run. Choose another name.")
    if path.exists() and not force:
        raise RunExistsError(f"{str(path)!r} exists. Name another file, or add --force.")
    return path
