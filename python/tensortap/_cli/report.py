"""tensortap report"""

from __future__ import annotations

import argparse

from tensortap._cli.options import RUN_HELP, default_output, output_file
from tensortap._cli.terminal import Progress, paragraph, print_json
from tensortap._query.trial import Trial

SUMMARY = "Write one HTML file with the findings and the curves"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help=RUN_HELP)
    parser.add_argument("-o", "--output", metavar="FILE", help="default: RUN/report.html")
    parser.add_argument("--force", action="store_true", help="replace FILE if it exists")


def execute(options: argparse.Namespace) -> int:
    trial = Trial(options.run)
    if options.output is None:
        path = output_file(default_output(trial, "report.html"), force=True)
    else:
        path = output_file(options.output, options.force)
    from tensortap._reporters.report import write_report

    with Progress("writing the report") as progress:
        write_report(trial, path, progress)
    if options.json:
        print_json({"written": [str(path)]})
    else:
        paragraph(f"Wrote {path}")
    return 0
