"""Merging the outliers of two gloo ranks, and comparing their replicas."""

import outlier_ranks
import pytest
from support import assert_outliers, run_on_two_ranks

import tensortap as tt


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_on_two_ranks(outlier_ranks.__file__, folder)
    return folder


@pytest.mark.parametrize("name", ["0", "1", "2", "3", "batch"])
def test_the_shards_give_the_outliers_of_the_whole_tensor(runs, name):
    trial, whole = tt.create_trial(runs / "shards"), outlier_ranks.whole().double().numpy()
    assert_outliers(trial.tensor(name), 0, whole, worker="all")
    table = trial.table(regex=f"^{name}$", worker="all")
    assert table["abs_argmax"].item() == abs(whole).argmax()


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_replicas_that_agree_and_shards_are_no_fault(runs, name):
    assert tt.create_trial(runs / name).check() == []


@pytest.mark.parametrize(
    ("name", "step", "advice"), [("no_sync", 8, "no_sync()"), ("unwrapped", 1, "wrap it")]
)
def test_replicas_that_drift_apart_are_found(runs, name, step, advice):
    (finding,) = tt.create_trial(runs / name).check()
    assert (finding.rule, finding.step, finding.worker) == ("replicas_diverged", step, "worker_1")
    assert advice in finding.message
