"""The `tensortap` command. It exits 0 when clean, 1 on a finding and 2 on an error."""

from __future__ import annotations

import argparse
import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from tensortap import _store
from tensortap._cli import check, diff, export, ls, report, show
from tensortap._cli.terminal import note
from tensortap._errors import TensortapError

_COMMANDS = {
    "ls": ls,
    "show": show,
    "check": check,
    "diff": diff,
    "report": report,
    "export": export,
}

# The reader's errors name Python's methods.
_REMEDIES = {
    " tensor_names() lists them all.": " `tensortap ls` lists them all.",
    " collections() lists them all.": " `tensortap ls` names them all.",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensortap",
        description="Read a recorded training run, and find where it went wrong.",
        epilog="Exits 0 when clean, 1 on a finding or a difference, and 2 on an error.",
    )
    parser.add_argument("--version", action="version", version=f"tensortap {_store.VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.SUMMARY, description=f"{module.SUMMARY}.", allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(execute=module.execute)
    return parser


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    note(f"warning: {str(message).removeprefix('tensortap: ')}")


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    options = parser.parse_args(arguments)
    if "execute" not in options:
        parser.print_help(sys.stderr)
        return 2
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = options.execute(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # As under `| head`. Python would fail once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        note("interrupted")
        return 130
    except (TensortapError, OSError) as error:
        message = str(error)
        for python, command in _REMEDIES.items():
            message = message.replace(python, command)
        note(f"error: {message}")
    except Exception:
        # Python's own status, 1, would read as a finding.
        traceback.print_exc()
    return 2
