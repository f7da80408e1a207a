"""Trial and Tensor."""

import sys
import threading
import time

import numpy as np
import pytest
import torch
from support import EVAL, EVERY_STEP, GLOBAL, TEN, assert_statistics, mlp, run_python, train
from torch import nn

import tensortap as tt


@pytest.fixture
def trial(run):
    model = mlp()
    with tt.attach(model, run, save_config=tt.SaveConfig(save_interval=2)) as hook:
        for step in range(5):
            train(model, 1)
            hook.save_scalar("loss", step / 2)
        hook.set_mode(EVAL)
        hook.save_scalar("accuracy", 0.75)
    return tt.create_trial(str(run))


def test_reading_does_not_import_torch(trial):
    result = run_python(
        """
        import sys, tensortap as tt
        trial = tt.create_trial(sys.argv[1])
        print(trial.tensor("loss").reduction_value(4, "median"), "torch" in sys.modules)
        """,
        trial.path,
    )
    assert result.stdout == "2.0 False\n", result.stderr


def test_names_can_be_filtered(trial):
    assert trial.tensor_names(step=1) == ["loss"]
    assert trial.tensor_names(mode=EVAL) == ["accuracy"]
    assert trial.tensor_names(step=5, mode=GLOBAL) == ["accuracy"]
    assert trial.tensor_names(step=2, regex="^2", collection="weights") == ["2.weight"]
    assert trial.tensor_names()[-2:] == ["loss", "accuracy"]


def test_a_tensor_with_no_train_step_defaults_to_its_own_mode(trial):
    assert trial.tensor("accuracy").value(0) == 0.75


def test_a_name_that_first_comes_late_still_takes_its_place_in_the_order(run):
    model = nn.Linear(4, 1, bias=False)
    with tt.attach(model, run, save_config=tt.SaveConfig(save_steps=[1])) as hook:
        for _ in range(2):
            hook.save_scalar("loss", train(model, 1)[0])
    names = tt.create_trial(run).tensor_names()
    assert (names[0], names[-1]) == ("weight", "loss")


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda t: t.tensor("0.wieght"), "Did you mean '0.weight'"),
        (lambda t: t.collection("gradient"), "Did you mean 'gradients'"),
        (lambda t: t.tensor("0.weight").shape(3), "nearest steps are 2 and 4"),
        (lambda t: t.tensor("0.weight").value(0), "save_raw_tensor"),
        (lambda t: t.tensor("0.weight").values(), "save_raw_tensor"),
        (lambda t: t.tensor("0.weight").reduction_value(0, "median"), "the run has min, max"),
        (lambda t: t.tensor("0.weight").reduction_value(0, "maen"), "Did you mean 'mean'"),
        (lambda t: t.tensor("0.weight").reduction_value(0, "histogram"), r"Use histogram\(\)"),
        (lambda t: t.tensor("loss").value(0, worker="worker_3"), "It has 'worker_0'"),
        (lambda t: t.tensor("loss").value("0"), "step must be a whole number"),
        (lambda t: t.steps("validation"), "is no mode"),
        (lambda t: t.tensor_names(regex="*"), "bad regex"),
        (lambda t: t.wait_for_steps([9]), "ended before TRAIN step 9"),
        (lambda t: tt.create_trial(t.path.parent / "rnu"), "no folder.*Did you mean 'run'"),
        (lambda t: tt.create_trial(t.path.parent), "runs in its folders 'run'"),
    ],
)
def test_a_miss_says_what_there_is(trial, ask, message):
    with pytest.raises(tt.TensortapError, match=message):
        ask(trial)


def test_a_live_run_shows_each_step_once_it_has_ended(run):
    with tt.Hook(run) as hook:
        trial = tt.create_trial(run)
        assert trial.steps() == []
        for step in range(3):
            hook.save_scalar("x", step)
            hook.step()
            hook.save_scalar("unfinished", 0)
            assert hook.flush()
            assert trial.tensor("x").value(step) == step
            assert trial.steps() == list(range(step + 1))
        with pytest.raises(TimeoutError, match="did not come within"):
            trial.wait_for_steps([3], timeout=0.1)


def test_waiting_returns_when_a_step_arrives_with_no_flush(run):
    with tt.Hook(run) as hook:
        trial = tt.create_trial(run)
        writer = threading.Thread(
            target=lambda: (time.sleep(0.2), hook.save_scalar("x", 5), hook.step())
        )
        writer.start()
        trial.wait_for_steps([0], timeout=60)
        writer.join()
        assert trial.tensor("x").value(0) == 5


def test_a_killed_run_reads_and_is_not_waited_for(run):
    run_python(
        """
        import os, sys, tensortap as tt
        hook = tt.Hook(sys.argv[1])
        hook.save_scalar("x", 1)
        hook.step()
        hook.flush()
        os.kill(os.getpid(), 9)
        """,
        run,
    )
    trial = tt.create_trial(run)
    assert trial.tensor("x").values() == {0: 1}
    with pytest.raises(tt.TensortapError, match="died before"):
        trial.wait_for_steps([1])


def test_a_live_reader_follows_an_overwrite(run):
    first = tt.Hook(run)
    first.save_scalar("old", 1)
    first.step()
    first.flush()
    trial = tt.create_trial(run)
    first.close()
    with tt.Hook(run, overwrite=True) as second:
        second.save_scalar("new", 2)
    assert trial.tensor_names() == ["new"]


def test_a_damaged_value_is_never_returned(run):
    with tt.Hook(run) as hook:
        for step in range(3):
            hook.save_tensor("x", np.full(16, 65 + step, np.uint8))
            hook.step()
    (segment,) = run.glob("*.tensortap-arrays")
    segment.write_bytes(segment.read_bytes().replace(b"B" * 16, b"B" * 15 + b"b"))
    tensor = tt.create_trial(run).tensor("x")
    with pytest.raises(tt.TensortapError, match=r"'x' at TRAIN step 1.* is damaged"):
        tensor.value(1)
    with pytest.warns(tt.TensortapWarning, match=r"step 1.* is damaged"):
        assert list(tensor.values()) == [0, 2]


def record_rank(run, monkeypatch, rank, tensor, **options):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", "2")
    model, config = nn.Identity(), tt.ReductionConfig([*TEN, "median", "histogram"])
    with tt.attach(model, run, reduction_config=config, save_config=EVERY_STEP, **options):
        model(tensor)


def test_workers_merge_exactly(run, monkeypatch):
    parts = [torch.randn(100), 5 + 2 * torch.randn(300)]
    for rank, part in enumerate(parts):
        record_rank(run, monkeypatch, rank, part)
    trial = tt.create_trial(run)
    tensor = trial.tensor("Identity_0/output_0")
    assert trial.workers() == tensor.workers(0) == ["worker_0", "worker_1"]
    assert_statistics(tensor.reduction_values(0), parts[0])
    assert_statistics(tensor.reduction_values(0, worker="worker_1"), parts[1])
    assert_statistics(tensor.reduction_values(0, worker="all"), torch.cat(parts))
    assert tensor.histogram(0, worker="all")[1].sum() == 400
    with pytest.raises(tt.TensortapError, match="cannot be merged"):
        tensor.reduction_value(0, "median", worker="all")
    assert trial.to_dataframe()["numel"].tolist() == [100]
    assert trial.to_dataframe(worker="all")["numel"].tolist() == [100, 300]


def test_with_one_worker_only_rank_0_writes(run, monkeypatch):
    for rank in (1, 0):
        record_rank(run, monkeypatch, rank, torch.ones(1), include_workers="one")
    assert tt.create_trial(run).workers() == ["worker_0"]


def test_workers_left_from_an_older_attempt_are_named(run, monkeypatch):
    for rank in (0, 1):
        record_rank(run, monkeypatch, rank, torch.ones(1))
    monkeypatch.delenv("RANK")
    monkeypatch.delenv("WORLD_SIZE")
    tt.Hook(run, overwrite=True).close()
    with pytest.warns(tt.TensortapWarning, match="'worker_1'.*older attempt"):
        tt.create_trial(run)


def test_to_dataframe(trial):
    frame = trial.to_dataframe()
    assert frame.query("tensor == 'loss'")["value"].tolist() == [0, 0.5, 1, 1.5, 2]
    assert frame.query("step == 2")["tensor"].tolist() == trial.tensor_names(step=2)
    row = frame.query("tensor == '1_0/output_0' and step == 4").iloc[0]
    assert (row["layer"], row["call"], row["kind"], row["mode"]) == ("1", 0, "output", "TRAIN")
    expected = trial.tensor("1_0/output_0").reduction_values(4)
    assert {name: row[name] for name in expected} == expected
    assert trial.to_dataframe(collection="biases", step=2)["tensor"].tolist() == [
        "0.bias",
        "2.bias",
    ]
    assert trial.to_dataframe(mode=GLOBAL, regex="accuracy")["global_step"].tolist() == [5]
    assert trial.to_dataframe(regex="nothing").empty


def test_to_dataframe_says_how_to_get_pandas(trial, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    monkeypatch.delitem(sys.modules, "tensortap._query.dataframe", raising=False)
    with pytest.raises(ImportError, match="pip install pandas"):
        trial.to_dataframe()
