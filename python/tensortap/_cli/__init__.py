"""The `tensortap` command. It exits 0 when clean, 1 on a finding and 2 on an error."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence

from tensortap import _store
from tensortap._errors import TensortapError
from tensortap._modes import modes
from tensortap._text import note, write_to_stderr

_RUN_HELP = "the folder that the run was recorded to, or its s3://, gs:// or az:// URL"
_RUNS_HELP = f"{_RUN_HELP}; further runs are compared with the first"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tensortap",
        description="Record a training run, read it, and find where it went wrong.",
        epilog="Exits 0 when clean, 1 on a finding or a difference, and 2 on an error.",
    )
    parser.add_argument("--version", action="version", version=f"tensortap {_store.VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, module: str, summary: str, json: bool = True) -> Callable[..., object]:
        """Add a command that runs the function `name` of `module`, and return its add_argument."""
        own = commands.add_parser(name, help=summary, description=f"{summary}.", allow_abbrev=False)
        own.set_defaults(module=module, function=name)
        if json:
            own.add_argument("--json", action="store_true", help="print JSON")
        return own.add_argument

    _add_run(command("run", "run", "Run a training script with no edit, and record it", json=False))

    add = command("ls", "ls", "List a run's tensors in execution order")
    add("run", help=_RUN_HELP)
    _add_filters(add)

    add = command("show", "show", "Show the layers at one step, or one tensor over its steps")
    add("run", help=_RUN_HELP)
    add("tensor", nargs="?", help="a tensor's name, or a module's path")
    add("--step", type=int, help="show this step; for one tensor, also its histogram")
    _add_filters(add)
    add("--worker", help='a worker such as worker_1, or "all" to merge the workers')
    add("--sort", metavar="REDUCTION", help='put the largest first: abs_max, std, "gradient", ...')
    add("--top", type=_positive, metavar="N", help="show only the first N rows")
    add("--depth", type=_positive, metavar="N", help="fold the modules below this depth")
    add("--all", action="store_true", help="show every row, however long the table gets")

    add = command("check", "check", "Run the rules, and say what went wrong")
    add("run", help=_RUN_HELP)
    add("--follow", action="store_true", help="keep checking a live run until it ends")
    add(
        "--exec",
        metavar="COMMAND",
        help="run this shell command for each new finding, with the finding's JSON on its stdin",
    )
    for flag, metavar, meaning in (
        ("--rule", "NAME", "run only this rule"),
        ("--skip", "NAME", "do not run this rule"),
        ("--set", "RULE.ARGUMENT=VALUE", "set a rule's argument, as in dead_relu.threshold=0.5"),
    ):
        add(flag, action="append", default=[], metavar=metavar, help=f"{meaning}; repeatable")
    add("--other", metavar="RUN", help="the run that similar_across_runs compares with")
    add("--all", action="store_true", help="print every finding of a group in full")

    add = command("diff", "diff", "Find where two runs first diverge")
    add("a", help="the folder or URL of the first run")
    add("b", help="the folder or URL of the second run")
    add("--rtol", type=float, default=1e-4, help="the relative tolerance; default: 1e-4")
    add("--atol", type=float, default=1e-7, help="the absolute tolerance; default: 1e-7")
    add(
        "--profile",
        action="store_true",
        help="give each tensor's relative error, and find the first that rounding does not explain",
    )
    _add_names(add)

    add = command(
        "precision", "precision", "Forecast what would overflow or vanish in another dtype"
    )
    add("run", help=_RUN_HELP)
    add(
        "--dtype",
        default="float16",
        choices=["float16", "float8", "float8_e4m3fn", "float8_e5m2"],
        help="default: float16; float8 means float8_e4m3fn",
    )
    _add_filters(add)
    add("--all", action="store_true", help="list every such tensor, not the first ten")

    add = command("report", "write", "Write one HTML file with the findings and the curves")
    add("runs", nargs="+", metavar="run", help=_RUNS_HELP)
    add("-o", "--output", metavar="FILE", help="the file to write; default: RUN/report.html")
    add("--force", action="store_true", help="replace FILE if it exists")
    _add_names(add)

    add = command("view", "view", "Show runs in a browser, and follow them live")
    add("runs", nargs="+", metavar="run", help=_RUNS_HELP)
    add("--port", type=int, default=6116, help="default: 6116; 0 takes any free port")
    add("--host", default="127.0.0.1", help="the address to listen on; default: 127.0.0.1")
    _add_names(add)

    add = command("export", "write", "Write a run as TensorBoard events, CSV, Parquet or npz")
    add("run", nargs="?", help=_RUN_HELP)
    for flag, metavar, meaning in (
        ("--tensorboard", "FOLDER", "TensorBoard events; default: RUN/tensorboard"),
        ("--csv", "FILE", "a row for each tensor and step; default: RUN/export.csv"),
        ("--parquet", "FILE", "the same table as Parquet; default: RUN/export.parquet"),
        ("--dataset", "FOLDER", "the same table as partitioned Parquet; default: RUN/dataset"),
        ("--npz", "FILE", "each tensor's curves and raw values; default: RUN/export.npz"),
    ):
        add(flag, nargs="?", const=True, metavar=metavar, help=f"write {meaning}")
    _add_filters(add)
    add("--force", action="store_true", help="replace FILE if it exists")

    add = command("sync", "sync", "Upload a run from a folder to a bucket")
    add("run", help="the folder that the run was recorded to")
    add("url", help="where it goes, such as s3://bucket/runs/a")
    add("--follow", action="store_true", help="keep uploading a live run until it ends")
    add("--force", action="store_true", help="replace another run that is at the URL")

    command("doctor", "doctor", "Check the installation, and compile now what recording will need")
    return parser


def _add_run(add: Callable[..., object]) -> None:
    """A flag has the name of the hook's option that it sets, and is None unless it is given."""
    add("-o", "--output", required=True, metavar="RUN", help="the folder or URL to record to")
    add("--save-interval", type=_positive, metavar="N", help="save the layers at every Nth step")
    add("--watch", choices=["light", "full", "off"], help="how closely to look for NaN and Inf")
    actions = ["warn", "raise", "skip"]
    add("--on-nonfinite", choices=actions, help="what to do about a NaN or Inf; default: warn")
    add("--on-spike", choices=[*actions, "off"], help="what to do about a spike; default: warn")
    for flag, metavar, meaning in (
        ("--include-collections", "A,B", "save only these collections"),
        ("--include-regex", "PATTERN", "also save the tensors whose names match"),
    ):
        add(flag, action="append", metavar=metavar, help=f"{meaning}; repeatable")
    add("--include-workers", choices=["all", "one"], help="with one, only rank 0 writes")
    add("--max-bytes", type=_positive, metavar="N", help="stop recording before this size")
    add("--resume-from-step", type=int, metavar="N", help="continue RUN from this step")
    for flag, meaning in (
        ("--overwrite", "replace an earlier run in RUN"),
        ("--snapshot", "save an incident's batches and weights, for a replay"),
        ("--save-all", "save all collections"),
        ("--export-tensorboard", "also write TensorBoard events"),
    ):
        add(flag, action="store_true", default=None, help=meaning)
    rest = argparse.REMAINDER
    add("-m", dest="python_module", nargs=rest, help="a module to run, and its arguments")
    add("script", nargs=rest, help="the script or a launcher such as torchrun, and its arguments")


def _add_names(add: Callable[..., object]) -> None:
    add(
        "--names",
        action="append",
        default=[],
        metavar="A=B",
        help='module A of the first run is B in another; repeatable, or "order" to match by order',
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of 1 or more, not {text!r}")
    return int(text)


def _add_filters(add: Callable[..., object]) -> None:
    add("--regex", help="use only the tensors whose name contains a match of this pattern")
    add("--collection", metavar="NAME", help="use only the tensors of this collection")
    add(
        "--mode",
        type=str.lower,
        choices=[mode.name.lower() for mode in modes],
        help="use only this mode; global means the steps of all modes, in the order they ran",
    )


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    note(f"warning: {getattr(message, 'text', None) or message}")


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # The caller has closed it, and wants only the status.
            setattr(sys, stream, io.StringIO())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    options = parser.parse_args(arguments)
    if "function" not in options:
        parser.print_help(sys.stderr)
        return 2
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            # Import only the chosen command, so that `ls` does not wait for NumPy.
            module = importlib.import_module(f"{__name__}.{options.module}")
            status: int = getattr(module, options.function)(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Keep Python's flush at exit from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        note("interrupted")
        return 130
    except (TensortapError, OSError) as error:
        note(f"error: {error}")
    except Exception:
        # Python would exit with 1, which means a finding here.
        write_to_stderr(traceback.format_exc())
    return 2
