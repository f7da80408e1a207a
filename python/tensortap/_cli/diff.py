"""The command `diff`."""

from __future__ import annotations

import argparse

from tensortap._cli.terminal import Progress, paragraph, print_json
from tensortap._query.diff import find_difference


def diff(options: argparse.Namespace) -> int:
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
