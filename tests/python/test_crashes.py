"""Jobs that are killed, interrupted or forked, and disks that fail or stall."""

import contextlib
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from command import as_json
from support import EVERY_STEP, RAW

import tensortap as tt

HANG = 120  # Seconds.


@contextlib.contextmanager
def child(method, target, *arguments):
    process = multiprocessing.get_context(method).Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def wait_until(condition):
    deadline = time.monotonic() + HANG
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def record(run, steps, flushed=None, **options):
    """Leaves the hook open. Every element of a step is its number."""
    if multiprocessing.parent_process():  # OpenMP's threads do not survive a fork.
        torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity())
    hook = tt.attach(model, run, save_config=EVERY_STEP, reduction_config=RAW, **options)
    for step in steps:
        model(torch.full((100_000,), float(step)))
        hook.save_scalar("last", step)
        if flushed is not None:
            hook.step()
            if step % 2 and hook.flush():
                flushed.value = step + 1
    return hook


def whole_steps(run):
    trial = tt.create_trial(run)
    for name in ("0_0/output_0", "1_0/output_0", "Sequential_0/output_0", "last"):
        values = trial.tensor(name).values()
        assert list(values) == trial.steps()
        assert all((value == step).all() for step, value in values.items())
    return trial.steps()


@pytest.mark.parametrize("seed", range(5))
def test_a_killed_job_is_read_checked_refused_and_resumed(run, seed):
    chance, flushed = random.Random(seed), multiprocessing.RawValue("q", 0)
    with child("fork", record, run, range(10**6), flushed):
        least = chance.randint(1, 6)
        wait_until(lambda: flushed.value >= least)
        live = tt.create_trial(run)
        with pytest.raises(FileExistsError, match="another hook is writing worker_0"):
            tt.Hook(run, overwrite=True)
        time.sleep(chance.uniform(0, 0.005))

    kept = len(whole_steps(run))
    assert whole_steps(run) == list(range(kept))
    assert kept >= flushed.value
    with pytest.raises(LookupError, match="died before"):
        live.wait_for_steps([kept])
    assert "stalled_training" in [finding.rule for finding in live.check()]
    with pytest.raises(FileExistsError, match="resume_from_step"):
        tt.Hook(run)
    record(run, [kept, kept + 1], resume_from_step=kept).close()
    assert whole_steps(run) == list(range(kept + 2))


def record_and_sleep(run, flushed):
    record(run, range(2), flushed)
    if os.fork() == 0:  # As a DataLoader's worker, which outlives the job.
        flushed.value = os.getpid()
    time.sleep(HANG)
    os._exit(0)


def test_the_command_tells_live_dead_and_finished_runs_apart(run):
    orphan = multiprocessing.RawValue("q", 0)
    with child("fork", record_and_sleep, run, orphan):
        wait_until(lambda: orphan.value > 2)
        assert as_json("ls", run)["state"] == "live"
    try:
        assert as_json("ls", run)["state"] == "dead"
        assert (
            as_json("check", run, "--follow", "--rule", "stalled_training", status=1)["step"] == 1
        )
        record(run, [2], resume_from_step=2).close()
        assert as_json("ls", run)["state"] == "finished"
    finally:
        os.kill(orphan.value, signal.SIGKILL)


def record_and_end(run, fails):
    record(run, range(3))
    if fails:
        raise RuntimeError("the job broke")


@pytest.mark.parametrize(("method", "fails"), [("fork", False), ("fork", True), ("spawn", False)])
def test_a_childs_own_hook_keeps_its_last_step_without_close(run, tmp_path, method, fails):
    with (
        record(tmp_path / "parent", range(2)),
        child(method, record_and_end, run, fails) as process,
    ):
        process.join(HANG)
        assert process.exitcode == fails
    assert whole_steps(run) == [0, 1, 2]
    assert whole_steps(tmp_path / "parent") == [0, 1]


def use_and_close(hook):
    hook.save_scalar("of the child", 1)
    hook.step()
    hook.flush()
    hook.close()


def test_a_forked_child_that_uses_the_parents_hook_changes_no_file(run):
    with record(run, range(2)) as hook:
        hook.step()
        hook.flush()
        before = {path: path.read_bytes() for path in run.iterdir()}
        with child("fork", use_and_close, hook) as process:
            process.join(HANG)
            assert process.exitcode == 0
        assert {path: path.read_bytes() for path in run.iterdir()} == before
        assert tt.create_trial(run)._run.state() == "live"
    assert whole_steps(run) == [0, 1]


def start_on_a_full_disk(run):
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    with pytest.raises(tt.TensortapError, match="cannot write"):
        tt.Hook(run)


def test_a_disk_that_is_full_from_the_start_is_refused_at_once_and_can_be_tried_again(run):
    with child("fork", start_on_a_full_disk, run) as process:
        process.join(HANG)
        assert process.exitcode == 0
    record(run, range(2)).close()
    assert whole_steps(run) == [0, 1]


# While the file $STALL exists, no large write ends.
STALLING_DISK = """
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
extern "C" ssize_t write(int file, const void* bytes, size_t count) {
  while (count > 100000 && access(getenv("STALL"), F_OK) == 0) usleep(1000);
  return syscall(SYS_write, file, bytes, count);
}
"""

STALLED_JOB = """
import os, signal, sys, numpy as np, tensortap as tt
signal.signal(signal.SIGINT, signal.default_int_handler)
with tt.Hook(sys.argv[1], max_queue_bytes=4_500_000) as hook:
    try:
        for step in range(100):
            hook.save_tensor("x", np.full(1_000_000, step, np.uint8))
            print(step, flush=True)
            hook.step()
    except KeyboardInterrupt:
        print("interrupted", flush=True)
        os.remove(os.environ["STALL"])
"""


def test_a_stalled_disk_makes_training_wait_and_ctrl_c_still_works(run, tmp_path):
    disk, stall = tmp_path / "disk.so", tmp_path / "stall"
    compiler = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", disk]
    subprocess.run(compiler, input=STALLING_DISK, text=True, check=True)
    stall.touch()
    environment = {**os.environ, "LD_PRELOAD": str(disk), "STALL": str(stall)}
    command = [sys.executable, "-c", STALLED_JOB, run]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
        assert [job.stdout.readline() for _ in range(5)] == [f"{step}\n" for step in range(5)]
        time.sleep(0.5)  # In which a job with no bound would run on.
        job.send_signal(signal.SIGINT)
        assert job.stdout.read() == "interrupted\n"
    assert job.returncode == 0
    values = tt.create_trial(run).tensor("x").values()
    assert {step: set(np.unique(value)) for step, value in values.items()} == {
        step: {step} for step in range(5)
    }
