"""The command `diff`."""

from __future__ import annotations

import argparse

from tensortap._cli.filters import parse_names
from tensortap._cli.terminal import Progress, paragraph, print_json, table
from tensortap._errors import ArgumentError
from tensortap._query.comparison import compare
from tensortap._query.diff import find_difference


def diff(options: argparse.Namespace) -> int:
    if options.profile:
        return _profile(options)
    if options.names:
        raise ArgumentError("--names needs --profile.")
    with Progress("comparing") as progress:
        found = find_difference(options.a, options.b, options.rtol, options.atol, progress)
    if options.json:
        print_json({"difference": found})
    elif found:
        paragraph(found.message[0].upper() + found.message[1:])
    else:
        paragraph(
            f"The runs agree at every step that both saved, within rtol {options.rtol:g} and atol"
            f" {options.atol:g}."
        )
    return 1 if found else 0


def _profile(options: argparse.Namespace) -> int:
    result = compare(options.a, options.b, names=parse_names(options.names))
    if options.json:
        print_json(result)
    else:
        rows = result._rows("<- first jump", " ")
        paragraph(f"Relative errors at {result.mode.name.lower()} step {result.step}:")
        print()
        table(rows, list(rows[0]))
        print()
        paragraph(result.message[0].upper() + result.message[1:])
    return 1 if result.first_jump else 0
