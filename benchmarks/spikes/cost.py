"""What vitals, spike detection and snapshots add to the cost of the defaults.

The differences are smaller than those between two copies of a model, so all settings take turns on
one copy. docs/performance.md gives the method.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import tensortap as tt

sys.path.append(str(Path(__file__).parents[1]))
from workloads import WORKLOADS, Workload

BASELINE = "no vitals and no spikes"
SETTINGS: dict[str, dict[str, Any]] = {
    BASELINE: {"save_config": tt.SaveConfig(), "on_spike": None},
    "the same again": {"save_config": tt.SaveConfig(), "on_spike": None},
    "the defaults": {},
    "snapshot=True": {"snapshot": True},
}
# For each model: the steps that a hook runs before it is timed, and while it is. The curves need 16
# steps of history, but on the slow models they cost too little to be worth the wait.
STEPS = {"mlp": (18, 12), "cnn": (1, 2), "gpt": (1, 2)}


def time_steps(workload: Workload, steps: tuple[int, int], options: dict[str, Any]) -> list[float]:
    optimizer = workload.optimizer
    with (
        tempfile.TemporaryDirectory() as run,
        # None of the steps from 101 on is a saved one.
        tt.attach(
            workload.model, run, optimizer=optimizer, resume_from_step=101, **options
        ) as hook,
    ):
        seconds = []
        for _ in range(sum(steps)):
            start = time.process_time()
            optimizer.zero_grad()
            torch.autograd.backward(loss := workload.loss())
            optimizer.step()
            hook.save_scalar("loss", loss)
            seconds.append(time.process_time() - start)
        return seconds[steps[0] :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=80)
    given = parser.parse_args()
    torch.set_num_threads(1)
    for model in given.models:
        workload = WORKLOADS[model]()
        seconds: dict[str, list[float]] = {name: [] for name in SETTINGS}
        for _ in range(given.rounds):
            for name in random.sample(list(SETTINGS), len(SETTINGS)):
                seconds[name] += time_steps(workload, STEPS[model], SETTINGS[name])
        # Other work on the machine only ever adds time, so the fast steps show the cost best.
        fast = {name: statistics.quantiles(own, n=10)[0] for name, own in seconds.items()}
        for name in list(SETTINGS)[1:]:
            print(f"{model}, {name}: {fast[name] / fast[BASELINE] - 1:+.1%}")


if __name__ == "__main__":
    main()
