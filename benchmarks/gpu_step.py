"""The time that recording adds to a step of GPT-2 small in bfloat16. scripts/gpu-check runs it.

A recorded and an unrecorded copy of the model train in alternating rounds. Each figure is printed
as one line of JSON.
"""

import argparse
import fcntl
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
from recorders import RECORDERS
from workloads import gpt

ROUNDS = 3
SAVE_INTERVAL = 100  # Also the length of a round, so that each round includes one saved step.
WARM_UP = 66  # By then both graphs are compiled, and the defaults have saved their early steps.
COMPILE_MODES = {"eager": None, "compiled": "default", "reduce-overhead": "reduce-overhead"}

Round = Callable[[int], float]


def trainer(recorder: str, mode: str, folder: Path, rehearse: bool) -> Round:
    """Return a function that trains for n steps and returns the seconds per step."""
    torch.manual_seed(0)
    device = torch.device("cpu" if rehearse else "cuda")
    with device:
        workload = gpt(1, 64, 64, 2, 8) if rehearse else gpt(12, 768, 50_304, 8, 1024)
    end_round = RECORDERS[recorder](workload.model, folder / recorder)
    if mode != "eager":
        compiled = torch.compile(workload.model, mode=COMPILE_MODES[mode], fullgraph=True)
        workload.model = cast(torch.nn.Module, compiled)
    synchronize = torch.get_device_module(device).synchronize

    def one_round(steps: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            workload.optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16):
                loss = workload.loss()
            torch.autograd.backward(loss)
            workload.optimizer.step()
        synchronize()
        seconds = time.perf_counter() - start
        end_round()
        return seconds / steps

    one_round(WARM_UP)
    return one_round


def added_time(plain: Round, recorded: Round, steps: int) -> float:
    return statistics.median(recorded(steps) / plain(steps) for _ in range(ROUNDS)) - 1


def report(name: str, added: float, target: float | None, rehearse: bool) -> None:
    outcome = "" if target is None else "met" if added <= target else "missed"
    detail = f"{added:+.1%}" + ("" if target is None else f" (target {target:.1%})")
    if rehearse:
        outcome, detail = "rehearsed", "a tiny model on the CPU, so there is no figure"
    print(json.dumps({"name": name, "outcome": outcome, "detail": detail}))


def measure(mode: str, folder: Path, rehearse: bool, lock: Path | None) -> None:
    # The recorded model comes first, because attaching discards graphs that are already compiled.
    recorded = trainer("tensortap-default", mode, folder, rehearse)
    plain = trainer("nothing", mode, folder, rehearse)
    torch.cuda.empty_cache()
    with (lock or folder / "lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        report("the defaults", added_time(plain, recorded, SAVE_INTERVAL), 0.02, rehearse)
        if mode == "eager":
            by_hand = added_time(plain, trainer("by-hand-stats", mode, folder, rehearse), 5)
            report("ten statistics by hand", by_hand, None, rehearse)
            ours = added_time(plain, trainer("tensortap-stats", mode, folder, rehearse), 20)
            report("ten statistics at every step", ours, min(0.15, by_hand / 10), rehearse)
        print(f"An unrecorded step takes {plain(10) * 1e3:.1f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=COMPILE_MODES)
    parser.add_argument("--rehearse", action="store_true", help="run a tiny model on the CPU")
    parser.add_argument("--lock", type=Path, help="a file to lock while measuring")
    given = parser.parse_args()
    if not given.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try the script without one, add --rehearse.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        measure(given.mode, Path(folder), given.rehearse, given.lock)


if __name__ == "__main__":
    main()
