"""The time that each recorder adds to a training step. docs/performance.md gives the method."""

import argparse
import json
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
from recorders import RECORDERS
from workloads import WORKLOADS

HERE = Path(__file__).parent
# These recorders need other versions of NumPy or protobuf, so each gets its own environment.
ENVIRONMENTS = {"smdebug-stats": "smdebug", "smdebug-raw": "smdebug", "wandb.watch": "wandb"}
# These recorders are so slow that a few rounds are enough to measure them.
PEERS = {"by-hand-stats", "add_histogram", *ENVIRONMENTS}
PEER_ROUNDS = 3


def timed_rounds(
    workload_name: str, recorder: str, folder: Path, compiled: bool
) -> Callable[[], float]:
    torch.manual_seed(0)
    workload = WORKLOADS[workload_name]()
    end_round = RECORDERS[recorder](workload.model, folder)
    if compiled:
        workload.model = cast(torch.nn.Module, torch.compile(workload.model, fullgraph=True))

    def one_round(steps: int = workload.steps_per_round) -> float:
        start = time.process_time()
        for _ in range(steps):
            workload.step()
        end_round()
        return time.process_time() - start

    one_round(2)
    return one_round


def measure(
    workload: str, recorders: list[str], rounds: int, folder: Path, compiled: bool
) -> dict[str, float]:
    """Alternate recorded and unrecorded rounds, so that changes in machine speed affect both."""
    torch.set_num_threads(1)
    plain = timed_rounds(workload, "nothing", folder, compiled)
    recorded = {name: timed_rounds(workload, name, folder / name, compiled) for name in recorders}
    ratios: dict[str, list[float]] = {name: [] for name in recorders}
    for _ in range(rounds):
        baseline = plain()
        for name, one_round in recorded.items():
            ratios[name].append(one_round() / baseline)
    return {name: statistics.median(values) - 1 for name, values in ratios.items()}


def python_for(recorder: str) -> Path:
    if recorder not in ENVIRONMENTS:
        return Path(sys.executable)
    name = ENVIRONMENTS[recorder]
    folder = HERE.parent / "build" / "peers" / name
    python, packages = folder / "bin" / "python", f"lib/python{sysconfig.get_python_version()}"
    link = folder / packages / "site-packages" / "shared_torch.pth"
    if not link.exists():
        print(f"Installing {name} into {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True)
        requirements = HERE / "requirements" / f"{name}.txt"
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", requirements], check=True)
        # Put our own packages last on its path, so that it finds torch among them.
        link.write_text(sysconfig.get_path("purelib"))
    return python


def measure_in_child(
    workload: str, recorders: list[str], rounds: int, compiled: bool
) -> dict[str, float]:
    print(f"{workload}: {', '.join(recorders)}", file=sys.stderr)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        options = ["--models", workload, "--rounds", str(rounds), "--only", *recorders]
        options += ["--compiled"] if compiled else []
        command = [str(python_for(recorders[0])), __file__, "--child", folder, *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        figures: dict[str, float] = json.loads((Path(folder) / "figures.json").read_text())
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=RECORDERS, default=list(RECORDERS))
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--compiled", action="store_true", help="train under torch.compile")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        figures = measure(given.models[0], given.only, given.rounds, given.child, given.compiled)
        (given.child / "figures.json").write_text(json.dumps(figures))
        return

    table: dict[str, dict[str, float]] = {model: {} for model in given.models}
    for model, column in table.items():
        if ours := [name for name in given.only if name not in PEERS]:
            column |= measure_in_child(model, ours, given.rounds, given.compiled)
        for peer in (name for name in given.only if name in PEERS):
            column |= measure_in_child(
                model, [peer], min(given.rounds, PEER_ROUNDS), given.compiled
            )
    print(f"| {'':20} |", *(f"{model:>7} |" for model in table))
    print("|---" * (len(table) + 1) + "|")
    for name in given.only:
        print(f"| {name:20} |", *(f"{column[name]:7.1%} |" for column in table.values()))


if __name__ == "__main__":
    main()
