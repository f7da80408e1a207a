"""The stored runs of formats 1 and 2, which every release must read. Never change their files.

NumPy computed the expected values of format 1 from the arrays that went into it. Those of format 2
follow from `stored_array`.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_statistics

import tensortap as tt

DATA = Path(__file__).parents[1] / "data"
EXPECTED = json.loads((DATA / "format-1.expected.json").read_text(encoding="utf-8"))


@pytest.fixture(params=["in place", "moved, with no index"])
def trial(request, tmp_path):
    if request.param == "in place":
        return tt.create_trial(DATA / "format-1")
    moved = tmp_path / "läufe 実験" / "run #1 (copy)"
    shutil.copytree(DATA / "format-1", moved, ignore=shutil.ignore_patterns("*-index"))
    return tt.create_trial(moved)


def test_steps_and_workers(trial):
    assert trial.workers() == EXPECTED["workers"]
    assert trial._run.state() == "finished"
    assert {mode.name: trial.steps(mode) for mode in tt.modes} == EXPECTED["steps"]
    for number, (mode, step) in enumerate(EXPECTED["all_steps"]):
        assert (trial.mode(number).name, trial.mode_step(number)) == (mode, step)
        assert trial.global_step(mode, step) == number
    with pytest.raises(LookupError):
        trial.mode(len(EXPECTED["all_steps"]))


def test_tensors(trial):
    assert sorted(trial.tensor_names()) == sorted(each["name"] for each in EXPECTED["tensors"])
    assert trial.tensor_names(step=2) == EXPECTED["order_at_train_step_2"]
    members = trial.collections()
    for expected in EXPECTED["tensors"]:
        for name in [expected["name"], *expected["aliases"]]:
            for field in ("name", "kind", "layer", "layer_class", "call"):
                assert getattr(trial.tensor(name), field) == expected[field]
        collections = [c for c in members if expected["name"] in members[c].tensor_names]
        assert sorted(collections) == sorted(expected["collections"])


def test_values(trial):
    table = trial.to_dataframe(mode="global", worker="all")
    rows = table.set_index(["tensor", "worker", "global_step"])
    assert len(rows) == len(EXPECTED["records"])
    for record in EXPECTED["records"]:
        tensor = trial.tensor(record["name"])
        place = record["step"], record["mode"], record["worker"]
        assert tensor.shape(*place) == tuple(record["shape"])
        assert tensor.dtype(*place) == record["dtype"]
        for name, number in record["reductions"].items():
            assert tensor.reduction_values(*place)[name] == pytest.approx(number, rel=1e-6)
        row = rows.loc[record["name"], record["worker"], record["global_step"]]
        assert row["wall_time"] == record["wall_time"]
        assert np.nan_to_num(row["loss_scale"]) == record["loss_scale"]
        if record["raw"]:
            value = tensor.value(*place)
            assert [repr(element) for element in value.ravel().tolist()] == record["elements"]
            assert value.shape == tuple(record["shape"])
        else:
            with pytest.raises(LookupError, match="raw value"):
                tensor.value(*place)


def test_histograms(trial):
    records = [record for record in EXPECTED["records"] if record["name"] == "fc_0/output_0"]
    assert len(records) == 2
    tensor = trial.tensor("fc_0/output_0")
    for record in records:
        elements = np.array(record["elements"], float)
        for absolute, values in [(False, elements), (True, np.abs(elements))]:
            edges, counts = tensor.histogram(2, worker=record["worker"], absolute=absolute)
            assert counts.sum() == values.size
            assert counts.tolist() == np.histogram(values, edges)[0].tolist()


def test_replicas_and_shards(trial):
    for expected in EXPECTED["merged_at_train_step_2"]:
        tensor = trial.tensor(expected["name"])
        assert tensor.shape(2, worker="all") == tuple(expected["shape"])
        for name, number in expected["reductions"].items():
            assert tensor.reduction_value(2, name, worker="all") == pytest.approx(number, rel=1e-6)


def test_the_finding(trial):
    finding = trial.first_nonfinite()
    assert {**vars(finding), "mode": finding.mode.name} == EXPECTED["finding"]


@pytest.mark.parametrize(
    ("name", "loss", "steps"),
    [("format-1", "loss", [2, 3]), ("smdebug-run", "CrossEntropyLoss_output_0", [0, 2, 4])],
)
def test_a_run_reads_from_a_read_only_folder(tmp_path, name, loss, steps):
    run = tmp_path / "nur lesen ä"
    shutil.copytree(DATA / name, run, ignore=shutil.ignore_patterns("*-index"))
    files = sorted(run.rglob("*"))
    for path in [run, *files]:
        path.chmod(0o555 if path.is_dir() else 0o444)
    # Permissions do not bind root. Another user cannot reach the folder by its path, but by /proc.
    code = """
import os, sys, numpy, tensortap as tt
run = f"/proc/self/fd/{os.open(sys.argv[1], os.O_RDONLY)}"
tt.create_trial(sys.argv[1]).tensor(sys.argv[2]).values()  # Imports all that is needed.
if os.getuid() == 0:
    os.setuid(65534)
assert not os.access(run, os.W_OK)
print(list(tt.create_trial(run).tensor(sys.argv[2]).values()))
"""
    output = subprocess.check_output([sys.executable, "-c", code, os.fspath(run), loss], text=True)
    assert output == f"{steps}\n"
    assert sorted(run.rglob("*")) == files


def stored_array(step):
    """What the layer `Identity` returned at this step of tests/data/format-2."""
    return (np.arange(6, dtype=np.float32).reshape(2, 3) - 1.5) * (step + 1) / 7


def test_a_run_of_format_2():
    """It has a sorted segment, a resumed one that is not, and a killed one in pieces."""
    trial = tt.create_trial(DATA / "format-2")
    assert trial._run.state() == "dead"
    attempt = [0] * 1500 + [1] * 4 + [2] * 3
    assert trial.tensor("count").values() == {s: 10 * s + a for s, a in enumerate(attempt)}
    output = trial.tensor("Identity_0/output_0")
    table = trial.table(collection="outputs")
    assert output.steps() == table.steps == [0, 700, 1400, 1502, 1505]
    for position, step in enumerate(table.steps):
        expected = stored_array(step)
        np.testing.assert_array_equal(output.value(step), expected, strict=True)
        assert_statistics({name: table[name][0, position] for name in table.reductions}, expected)
        assert table["median"][0, position] == pytest.approx(np.median(expected))
        assert table["abs_min"][0, position] == np.abs(expected).min()
        edges, counts = output.histogram(step)
        assert counts.tolist() == np.histogram(expected, edges)[0].tolist()


@pytest.mark.parametrize(("name", "step"), [("format-1", 3), ("format-2", 1506)])
def test_a_stored_run_is_resumed_in_the_newest_format(run, name, step):
    shutil.copytree(DATA / name, run)
    before = tt.create_trial(DATA / name).table(worker="worker_0", steps=range(step))
    with tt.Hook(run, resume_from_step=step) as hook:
        hook.save_scalar(before.names[-1], 42)
    after = tt.create_trial(run).table(worker="worker_0")
    assert after.steps == [*before.steps, step]
    rows = [after.names.index(one) for one in before.names]
    np.testing.assert_array_equal(after["l2"][rows, :-1], before["l2"])
    assert after["value"][rows[-1], -1] == 42
