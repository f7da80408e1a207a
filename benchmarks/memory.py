"""The memory that recording the ten statistics adds: at its peak, and over a long run."""

import multiprocessing
import resource
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from recorders import RECORDERS
from torch import nn
from workloads import WORKLOADS, Workload

LONG_RUN = 100_000


def tiny() -> Workload:
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    return Workload(model, torch.randn(4, 8), torch.randint(2, (4,)), 1)


def peaks(make: Callable[[], Workload], recorder: str, steps: list[int], out: Path) -> list[float]:
    """The process's peak memory in MB, after each of these numbers of steps."""
    torch.set_num_threads(1)
    workload = make()
    RECORDERS[recorder](workload.model, out)
    found = []
    for step in range(1, steps[-1] + 1):
        workload.step()
        if step in steps:
            found.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
    return found


def in_fresh_process(make: Callable[[], Workload], recorder: str, steps: list[int]) -> list[float]:
    with tempfile.TemporaryDirectory() as out, multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(peaks, (make, recorder, steps, Path(out)))


def main() -> None:
    for name, make in WORKLOADS.items():
        (plain,), (recorded,) = (
            in_fresh_process(make, r, [20]) for r in ("nothing", "tensortap-stats")
        )
        print(f"{name}: {recorded - plain:+.0f} MB at the peak, beside {plain:.0f} MB unrecorded")
    steps = [LONG_RUN // 100, *range(LONG_RUN // 4, LONG_RUN + 1, LONG_RUN // 4)]
    first, *later = in_fresh_process(tiny, "tensortap-stats", steps)
    for step, peak in zip(steps[1:], later, strict=True):
        print(f"step {step:,}: {peak - first:+.0f} MB since step {steps[0]:,}")


if __name__ == "__main__":
    main()
