"""tensortap diff"""

from __future__ import annotations

import argparse

from tensortap._cli.terminal import Progress, paragraph, print_json

SUMMARY = "Find the first tensor at which two runs part"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", help="the folder of one run")
    parser.add_argument("b", help="the folder of the other")
    parser.add_argument("--rtol", type=float, default=1e-4, help="relative tolerance (1e-4)")
    parser.add_argument("--atol", type=float, default=1e-7, help="absolute tolerance (1e-7)")


def execute(options: argparse.Namespace) -> int:
    from tensortap._query.diff.search import find_difference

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
