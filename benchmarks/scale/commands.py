"""Measures the commands on 2,000 tensors, beside pyarrow reading the same numbers from Parquet."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tensortap as tt
from tensortap.rules._check import Checker, default_rules

TENSORS = 2000
STEPS = 10_000
ROUNDS = 5
TENSORTAP = [sys.executable, "-m", "tensortap"]

# The baseline gets the fastest file: only the ten statistics, and two small integers as keys.
WRITE_PARQUET = """
import sys, numpy as np, pyarrow as pa, pyarrow.parquet as pq, tensortap as tt
trial, writer = tt.create_trial(sys.argv[1]), None
for first in range(0, len(trial.steps()), 500):
    table = trial.table(regex="blocks", steps=range(first, first + 500))
    keys = {
        "tensor": np.repeat(np.arange(len(table.names), dtype=np.int32), len(table.steps)),
        "step": np.tile(np.array(table.steps, np.int32), len(table.names)),
    }
    part = pa.table(keys | {name: table[name].ravel() for name in table.reductions})
    repeating = ["tensor", "step", "isnan", "isinf", "zeros"]
    writer = writer or pq.ParquetWriter(
        sys.argv[2], part.schema, compression="zstd", use_dictionary=repeating
    )
    writer.write_table(part)
writer.close()
"""
READ_PARQUET = """
import sys, pyarrow.parquet as pq
assert pq.read_table(sys.argv[1]).num_rows == int(sys.argv[2])
"""
# This never holds the whole table, and so does not pay for 2 GB of fresh memory.
READ_ROW_GROUPS = """
import sys, pyarrow.parquet as pq
file = pq.ParquetFile(sys.argv[1])
assert sum(file.read_row_group(i).num_rows for i in range(file.num_row_groups)) == int(sys.argv[2])
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def cost_of(command: list[str]) -> Cost:
    """Run the command in a new process, so that its start and its imports count."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != 0:
        raise RuntimeError(f"{command} has failed")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3)


def commands_for(run: Path) -> dict[str, list[str]]:
    return {
        "check": [*TENSORTAP, "check", str(run)],
        "diff with itself": [*TENSORTAP, "diff", str(run), str(run)],
        "report": [*TENSORTAP, "report", str(run), "-o", f"{run}.html", "--force"],
        "ls": [*TENSORTAP, "ls", str(run)],
    }


def size_of(run: Path) -> int:
    return sum(path.stat().st_size for path in run.iterdir())


def beside_parquet(writer: Path, folder: Path) -> None:
    run, parquet = folder / "run", folder / "run.parquet"
    subprocess.run([writer, run, "1", str(TENSORS), str(STEPS), "finished"], check=True)
    subprocess.run([sys.executable, "-c", WRITE_PARQUET, run, parquet], check=True)
    values = TENSORS * STEPS
    ours, theirs = size_of(run) / values, parquet.stat().st_size / values
    print(f"bytes for a value: {ours:.1f}; in Parquet {theirs:.1f}")
    baselines = {
        name: [sys.executable, "-c", code, str(parquet), str(values)]
        for name, code in (("read_table", READ_PARQUET), ("read_row_group", READ_ROW_GROUPS))
    }
    commands = baselines | commands_for(run)
    # The commands take turns, so that a slow moment affects them all. One round fills the cache.
    rounds = [{name: cost_of(one) for name, one in commands.items()} for _ in range(ROUNDS + 1)][1:]
    for name in commands:
        seconds = statistics.median(one[name].seconds for one in rounds)
        cpu = statistics.median(one[name].cpu_seconds for one in rounds)
        memory = max(one[name].megabytes for one in rounds)
        print(f"{name}: {seconds:.2f} s, {cpu:.2f} s of CPU time, {memory:.0f} MB")
        for base in baselines if name not in baselines else ():
            ratios = sorted(one[name].seconds / one[base].seconds for one in rounds)
            spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
            print(
                f"  {statistics.median(ratios):.2f} times pyarrow's {base} ({spread})", flush=True
            )


def ten_times_the_steps(writer: Path, folder: Path) -> None:
    run = folder / "run"
    subprocess.run([writer, run, "1", str(TENSORS), str(10 * STEPS), "finished"], check=True)
    print(f"{10 * STEPS:,} steps: {size_of(run) / 1e9:.1f} GB")
    export = [*TENSORTAP, "export", str(run), "--collection", "weights"]
    exports = {
        "export the weights as Parquet": [*export, "--parquet", f"{run}.parquet"],
        "export the weights as a dataset": [*export, "--dataset", f"{run}.dataset"],
    }
    for name, command in (commands_for(run) | exports).items():
        cost = cost_of(command)
        print(f"  {name}: {cost.seconds:.1f} s, {cost.megabytes:.0f} MB", flush=True)


@contextlib.contextmanager
def timer(times: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    times.append(time.perf_counter() - start)


def follow(writer: Path, folder: Path) -> None:
    """Time the passes of `check --follow`, without the start of the process."""
    command = [str(writer), str(folder), "1", str(TENSORS), str(STEPS), "live"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as job:
        assert job.stdin is not None
        assert job.stdout is not None
        job.stdout.readline()
        full: list[float] = []
        later: list[float] = []
        for _ in range(ROUNDS + 1):
            with timer(full):
                checker = Checker(tt.create_trial(folder), default_rules())
                checker.run()
        for _ in range(100):
            job.stdin.write(b"10\n")
            job.stdout.readline()
            with timer(later):
                checker.run()
    whole, each = statistics.median(full[1:]), statistics.median(later)
    print(
        f"a pass of --follow after 10 new steps: {each * 1e3:.1f} ms, {each / whole:.2%} of a full"
        f" pass of {whole:.2f} s; the slowest of 100 took {max(later) * 1e3:.0f} ms"
    )
