"""Measures reading large runs. Each figure is the median of nine fresh processes."""

import argparse
import importlib
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import commands
import numpy as np
import viewer

import tensortap as tt

WRITER = Path(__file__).parents[2] / "build/dev/benchmarks/scale/benchmark_write_run"
ROUNDS = 9
OUTPUT = "blocks.7_0/output_0"

Work = Callable[[Path, int], None]


def made_up(
    run: Path, *, steps: int, workers: int = 1, tensors: int = 0, dead: bool = False
) -> Path:
    sizes = map(str, (workers, tensors, steps))
    subprocess.run([WRITER, run, *sizes, "dead" if dead else "finished"], check=True)
    return run


def timed(work: Work, run: Path, size: int) -> tuple[float, float]:
    start = time.perf_counter()
    work(run, size)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def measure(label: str, work: Work, runs: dict[int, Path], *, cold: bool = False) -> list[float]:
    """Return the median seconds on each run. Runs alternate, so a slow machine affects them all."""
    results: dict[int, list[tuple[float, float]]] = {size: [] for size in runs}
    for size, run in [*runs.items()] * ROUNDS:
        for path in run.iterdir() if cold else ():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results[size].append(pool.apply(timed, (work, run, size)))
    times = []
    for size, rounds in results.items():
        seconds, megabytes = map(statistics.median, zip(*rounds, strict=True))
        print(f"{label.format(size)}: {seconds:.3f} s, {megabytes:.0f} MB", flush=True)
        times.append(seconds)
    if len(times) == 2:
        print(f"  ten times the steps take {times[1] / times[0]:.1f} times as long")
    return times


def read_loss(run: Path, steps: int) -> None:
    values = tt.create_trial(run).tensor("loss").values()
    assert len(values) == steps
    assert values[steps - 1] == 1 / steps


def read_events(folder: Path, steps: int) -> None:
    module = importlib.import_module("tensorboard.backend.event_processing.event_accumulator")
    events = module.EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    assert len(events.Scalars("losses/loss")) == steps


def long(folder: Path) -> None:
    runs = {steps: made_up(folder / str(steps), steps=steps) for steps in (100_000, 1_000_000)}
    ours, _ = measure("{:,} steps of a scalar", read_loss, runs)
    export = [sys.executable, "-m", "tensortap", "export", str(runs[100_000]), "--tensorboard"]
    subprocess.run(export, check=True, capture_output=True)
    events = {100_000: runs[100_000] / "tensorboard/train"}
    (theirs,) = measure("{:,} steps, by TensorBoard", read_events, events)
    print(f"  {theirs / ours:.0f} times as long as tensortap")


def read_curve(run: Path, steps: int) -> None:
    tensor = tt.create_trial(run).tensor(OUTPUT)
    assert len([tensor.reduction_value(step, "std") for step in tensor.steps()]) == steps


def wide(folder: Path) -> None:
    runs = {n: made_up(folder / str(n), tensors=2000, steps=n) for n in (1000, 10_000)}
    label = "one curve of 2,000 tensors by {:,} steps"
    measure(f"{label}, from the disk", read_curve, runs, cold=True)
    measure(f"{label}, cached", read_curve, runs)


def merge_ranks(run: Path, workers: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
    tensor = tt.create_trial(run).tensor(OUTPUT)
    assert len(tensor.workers(9)) == workers
    assert abs(tensor.reduction_value(9, "std", worker="all") - 1) < 0.05


def ranks(folder: Path) -> None:
    run = made_up(folder, workers=512, tensors=200, steps=10, dead=True)
    measure("{} workers of 200 tensors, one dead: open, merge one", merge_ranks, {512: run})


def live(folder: Path) -> None:
    for steps in (1000, 1_000_000):
        run = made_up(folder / str(steps), steps=steps)
        with tt.Hook(run, resume_from_step=steps) as hook:
            trial, times = tt.create_trial(run), []
            loss = trial.tensor("loss")
            for step in range(steps, steps + 200):
                hook.save_scalar("loss", step)
                hook.step()
                hook.flush()
                start = time.perf_counter()
                trial.wait_for_steps([step])
                assert loss.value(step) == step
                times.append(time.perf_counter() - start)
        print(f"a new step of a live run of {steps:,}: {statistics.median(times) * 1e6:.0f} us")


def huge(folder: Path) -> None:
    elements = np.arange(3 << 28, dtype=np.int32)
    start = time.perf_counter()
    with tt.Hook(folder) as hook:
        hook.save_tensor("huge", elements)
    written = time.perf_counter()
    value = tt.create_trial(folder).tensor("huge").value(0)
    read = time.perf_counter()
    assert np.array_equal(value, elements)
    print(
        f"a raw tensor of 3 GiB: written in {written - start:.1f} s, read in {read - written:.1f} s"
    )


def parquet(folder: Path) -> None:
    commands.beside_parquet(WRITER, folder)


def follow(folder: Path) -> None:
    commands.follow(WRITER, folder)


def memory(folder: Path) -> None:
    commands.ten_times_the_steps(WRITER, folder)


def view(folder: Path) -> None:
    viewer.view(WRITER, folder)


def main() -> None:
    known = {
        each.__name__: each
        for each in (parquet, follow, memory, long, wide, ranks, live, huge, view)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}; by default, all")
    for name in parser.parse_args().names or known:
        if name not in known:
            parser.error(f"there is no measurement {name!r}")
        with tempfile.TemporaryDirectory() as folder:
            # A child inherits its parent's peak memory, so each measurement needs a fresh parent.
            child = multiprocessing.get_context("spawn").Process(
                target=known[name], args=(Path(folder),)
            )
            child.start()
            child.join()
        if child.exitcode:
            sys.exit(f"the measurement {name} has failed")


if __name__ == "__main__":
    main()
