"""Applies the options that choose tensors."""

from __future__ import annotations

import argparse

from tensortap import _store
from tensortap._errors import ArgumentError, NotFoundError
from tensortap._modes import modes
from tensortap._query.trial import Trial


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
        raise unknown("collection", options.collection, list(trial.collections())) from None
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


def unknown(what: str, name: str, known: list[str]) -> NotFoundError:
    """The reader's own error recommends a Python method, but this user needs a command."""
    hint = _store.suggestion(name, known)
    return NotFoundError(f"the run has no {what} {name!r}.{hint} `tensortap ls` lists them all.")


def parse_names(given: list[str]) -> dict[str, str] | str | None:
    if given == ["order"]:
        return "order"
    if wrong := [one for one in given if "=" not in one]:
        raise ArgumentError(f'--names takes A=B, or only "order", but not {wrong[0]!r}.')
    return {a.strip(): b.strip() for a, _, b in (one.partition("=") for one in given)} or None
