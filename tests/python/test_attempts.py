"""Runs that are resumed or overwritten on other numbers of ranks, or that lack a rank's files."""

import fcntl
import shutil
import struct

import pytest
import torch
from support import EVAL, EVERY_STEP, TRAIN
from torch import nn

import tensortap as tt


@pytest.fixture
def job(run, monkeypatch):
    """Runs the ranks one after another. Each saves `value`, and evaluates every five steps."""

    def record(ranks, steps, value, order=1, nan_at=None, **options):
        for rank in range(ranks)[::order]:
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(ranks))
            with tt.Hook(run, on_nonfinite=lambda _: None, **options) as hook:
                for step in steps:
                    hook.set_mode(TRAIN)
                    hook.save_scalar("value", value)
                    hook.save_scalar("loss", torch.nan if step == nan_at else 0)
                    hook.step()
                    if step % 5 == 4:
                        hook.set_mode(EVAL)
                        hook.save_scalar("value", value)
                        hook.step()

    return record


def sums(trial, mode):
    value = trial.tensor("value")
    return [value.reduction_value(step, "sum", mode, "all") for step in value.steps(mode)]


@pytest.mark.parametrize("order", [1, -1])
def test_each_step_comes_from_the_ranks_of_one_attempt(job, run, order):
    job(4, range(22), 100, order, nan_at=17)
    job(2, range(7, 16), 10, order, resume_from_step=7)
    trial = tt.create_trial(run)
    assert sums(trial, TRAIN) == [400] * 7 + [20] * 9
    assert sums(trial, EVAL) == [400, 20, 20]
    assert trial.first_nonfinite() is None

    job(5, range(12, 20), 1, order, resume_from_step=12)
    for reader in (trial, tt.create_trial(run)):
        assert reader.tensor("value").value(13) == 1
        assert sums(reader, TRAIN) == [400] * 7 + [20] * 5 + [5] * 8
        assert sums(reader, EVAL) == [400, 20, 5, 5]


def test_a_run_that_fewer_ranks_have_overwritten_is_gone(job, run):
    job(4, range(9), 100, nan_at=2)
    job(2, range(3), 1, overwrite=True)
    with pytest.warns(tt.TensortapWarning, match="'worker_2'.*older attempt"):
        trial = tt.create_trial(run)
    assert sums(trial, TRAIN) == [2] * 3
    assert trial.first_nonfinite() is None


def test_a_rank_whose_files_are_missing_is_named(job, run):
    job(4, range(3), 1)
    for path in run.glob("worker_2.*"):
        path.unlink()
    with pytest.warns(tt.TensortapWarning, match="leaves out 'worker_2'"):
        assert sums(tt.create_trial(run), TRAIN) == [3] * 3


def test_a_rank_that_ended_early_is_named(job, run, tmp_path):
    job(2, range(2), 1)
    shutil.move(run, tmp_path / "short")
    job(2, range(4), 1)
    for path in (tmp_path / "short").glob("worker_1.*"):
        shutil.copy(path, run)
    value = tt.create_trial(run).tensor("value")
    assert value.reduction_value(1, "sum", worker="all") == 2
    with pytest.warns(tt.TensortapWarning, match="leaves out 'worker_1' at TRAIN step 3"):
        value.reduction_value(3, "sum", worker="all")


def test_a_missing_last_segment_is_named(job, run):
    job(1, range(4), 1)
    job(1, range(2, 4), 2, resume_from_step=2)
    (run / "worker_0.000001.tensortap").unlink()
    with pytest.warns(tt.TensortapWarning, match="000001.tensortap' is missing"):
        tt.create_trial(run)


def test_tensors_that_differ_between_ranks_are_not_merged_silently(run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        model = nn.BatchNorm1d(3)
        model.running_mean += 1 + rank
        model.weight.data += rank
        with tt.attach(model, run, save_all=True, save_config=EVERY_STEP):
            model(torch.randn(4, 3)).sum().backward()
    trial = tt.create_trial(run)
    with pytest.warns(tt.TensortapWarning, match="copies of 'running_mean' differ"):
        assert trial.tensor("running_mean").reduction_value(0, "l1", worker="all") == 3
    with pytest.warns(tt.TensortapWarning, match="'weight' differs.*takes them for shards"):
        assert trial.tensor("weight").reduction_value(0, "l1", worker="all") == 9


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": 2, "SLURM_NTASKS": 4},
        {
            "OMPI_COMM_WORLD_RANK": 2,
            "OMPI_COMM_WORLD_SIZE": 4,
            "SLURM_PROCID": 0,
            "SLURM_NTASKS": 1,
        },
        {"PMI_RANK": 2, "PMI_SIZE": 4},
        {"RANK": 2, "WORLD_SIZE": 4, "SLURM_PROCID": 1, "SLURM_NTASKS": 2},
    ],
)
def test_the_rank_comes_from_the_innermost_launcher(run, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    tt.Hook(run).close()
    assert tt.create_trial(run).workers() == ["worker_2"]


def test_a_batch_script_without_srun_is_a_job_of_one_rank(run, monkeypatch):
    for name, value in {"SLURM_JOB_ID": 9, "SLURM_PROCID": 0, "SLURM_NTASKS": 4}.items():
        monkeypatch.setenv(name, str(value))
    with tt.Hook(run) as hook:
        hook.save_scalar("x", 2)
    # It would warn if it missed three ranks.
    assert tt.create_trial(run).tensor("x").reduction_value(0, "mean", worker="all") == 2


def test_a_task_is_told_if_its_guessed_rank_keeps_it_from_recording(run, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "3")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    with pytest.warns(tt.TensortapWarning, match="SLURM_PROCID makes this process rank 3"):
        tt.Hook(run, include_workers="one").close()


def test_a_live_reader_reads_a_hole_again_once_it_is_filled(job, run, tmp_path):
    """A shared file system may show another host a later page before an earlier one."""
    job(1, range(400), 1)
    data = (run / "worker_0.000000.tensortap").read_bytes()
    (live := tmp_path / "live").mkdir()
    segment = live / "worker_0.000000.tensortap"
    with (live / "worker_0.tensortap-lock").open("w") as lock:
        fcntl.fcntl(lock, fcntl.F_OFD_SETLK, struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 0, 0))
        segment.write_bytes(data[:8192] + bytes(4096) + data[12288:])
        with pytest.warns(tt.TensortapWarning, match="damaged"):
            steps = (trial := tt.create_trial(live)).tensor("value").steps()
        assert 0 < len(steps) < 400  # The hole hides only the steps near it.
        segment.write_bytes(data + b"\0")
        assert trial.tensor("value").steps() == list(range(400))
