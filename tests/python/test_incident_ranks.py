"""Incidents on two gloo ranks. incident_ranks.py is the job, and rank 1 gets its bad batches."""

import incident_ranks
import pytest
import torch
from incident_jobs import regressor
from support import run_on_two_ranks

import tensortap as tt

WATCHES = pytest.mark.parametrize("watch", ["full", "light"])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_on_two_ranks(incident_ranks.__file__, folder)
    return folder


def results(runs, name):
    return [torch.load(runs / f"results-{rank}")[name] for rank in range(2)]


@WATCHES
def test_each_incident_is_listed_once_with_its_rank_and_micro_batch(runs, watch):
    found = [(f.rule, f.step, f.worker, f.call) for f in tt.create_trial(runs / watch).incidents()]
    assert found == [("spike", 30, "worker_1", 1), ("nonfinite", 45, "worker_1", 0)]


@WATCHES
def test_all_ranks_skip_the_same_updates(runs, watch):
    first, second = results(runs, watch)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[1][0]["step"] == 60 - 2
    norm = tt.create_trial(runs / watch).tensor("vitals/grad_norm")
    assert str(norm.values(worker="worker_0")) == str(norm.values(worker="worker_1"))
    assert norm.reduction_value(59, "l2", worker="all") == pytest.approx(first[2], rel=1e-5)


@WATCHES
def test_one_rank_is_replayed_without_a_process_group(runs, watch):
    spike, nan = (tt.replay(regressor(), runs / watch, step) for step in (30, 45))
    assert (spike.reproduced, spike.samples, spike.micro_batch) == (True, incident_ranks.ROWS, 1)
    assert (nan.phase, nan.samples) == ("input", [2])
    assert "on worker_1" in nan.message


def test_the_shards_norms_give_the_whole_norm(runs):
    norm = tt.create_trial(runs / "sharded").tensor("vitals/grad_norm")
    expected, _ = results(runs, "sharded")
    assert norm.reduction_value(3, "l2", worker="all") == pytest.approx(expected, rel=1e-5)


def test_a_sharded_model_cannot_skip_and_needs_its_whole_weights_for_a_replay(runs):
    assert all("needs DistributedDataParallel" in one for one in results(runs, "refused"))
    assert (
        "Load this step's whole weights"
        in tt.create_trial(runs / "sharded-nan").incidents()[0].message
    )
    result = tt.replay(regressor(), runs / "sharded-nan")
    assert result.samples == [2]
    assert "took those from your model" in result.message


def test_one_rank_cannot_skip_alone(runs):
    assert 'not all ranks have "skip" for on_nonfinite' in torch.load(runs / "results-0")["alone"]
