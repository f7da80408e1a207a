"""Runs that smdebug wrote. The sample is a real one, with what smdebug itself reads of it."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from command import as_json, tensortap
from smdebug_files import DTYPES, finish, write, write_collections, write_step
from support import GLOBAL, assert_equal, assert_statistics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tensortap as tt

SAMPLE = Path(__file__).parents[1] / "data" / "smdebug-run"
EXPECTED = json.loads(SAMPLE.with_suffix(".expected.json").read_text())


def reduced(name, **numbers):
    return {f"smdebug/reductions/{op}/{name}": np.float32(x) for op, x in numbers.items()}


def test_the_samples_steps_names_and_collections():
    trial = tt.create_trial(SAMPLE)
    assert trial.workers() == EXPECTED["workers"]
    assert [mode.name for mode in trial.modes()] == EXPECTED["modes"]
    assert {mode.name: trial.steps(mode) for mode in tt.modes} == EXPECTED["steps"]
    assert sorted(trial.tensor_names()) == EXPECTED["tensor_names"]
    for name, members in EXPECTED["collections"].items():
        assert sorted(trial.collection(name).tensor_names) == members
    assert len(trial.to_dataframe(mode=GLOBAL)) == len(EXPECTED["records"])


def test_the_samples_values():
    trial = tt.create_trial(SAMPLE)
    for record in EXPECTED["records"]:
        tensor, place = trial.tensor(record["name"]), (record["mode_step"], record["mode"])
        assert trial.global_step(record["mode"], record["mode_step"]) == record["step"]
        if value := record["value"]:
            assert_equal(tensor.value(*place), np.array(value["data"], value["dtype"]))
        else:
            with pytest.raises(LookupError, match="raw value"):
                tensor.value(*place)
        if record["shape"] is None:
            with pytest.raises(LookupError, match="did not save the shape"):
                tensor.shape(*place)
        else:
            assert tensor.shape(*place) == tuple(record["shape"])
        stored = {
            "abs_" * each["abs"] + each["name"]: each["data"] for each in record["reductions"]
        }
        assert {name: tensor.reduction_value(place[0], name, place[1]) for name in stored} == stored
        if stored or not value:
            assert tensor.reduction_values(*place) == stored
        else:
            assert_statistics(tensor.reduction_values(*place), tensor.value(*place))


def test_kinds_and_layers_are_read_off_the_names(run):
    expected = {
        "Net_blk.0.weight": ("parameter", "blk.0", None),
        "Net_scale": ("parameter", "Net", None),
        "gradient/Net_scale": ("gradient", "Net", None),
        "gradient/Net_my_fc.bias": ("gradient", "my_fc", None),
        "blk.relu_2_output_11": ("output", "blk.relu_2", "ReLU"),
        "weight_norm_input_0": ("input", "weight_norm", None),
        "MSELoss_output_0": ("output", "MSELoss", "MSELoss"),
        "scalar/val_loss": ("scalar", None, None),
        "class_weights": ("tensor", None, None),
    }
    write_step(run, 0, dict.fromkeys(expected, np.ones(1)))
    trial = tt.create_trial(run)
    tensors = map(trial.tensor, trial.tensor_names())
    assert {t.name: (t.kind, t.layer, t.layer_class) for t in tensors} == expected
    assert trial.tensor_names(collection="losses") == ["MSELoss_output_0", "scalar/val_loss"]


def test_every_dtype_and_text(run):
    values = {name: np.array([[-3, 0, 100]]).astype(name) for name in DTYPES}
    values |= {"text": np.array(["a", "größe"]), "empty": np.zeros((0, 2), np.float32)}
    write_step(run, 0, values, shapes={"int8": [1, 3]})
    finish(run)
    for name, value in values.items():
        assert_equal(tt.create_trial(run).tensor(name).value(0), value)
    assert as_json("show", run, "text", "--step", 0)["value"] == ["a", "größe"]


def test_several_workers(run):
    for rank in (10, 2, 0):
        values = {"x": np.arange(3.0) + rank, **reduced("y", std=rank)}
        write_step(run, 0, values, worker=f"worker_{rank}")
    write_step(run, 0, {"x": np.array([7.0])}, worker="algo-1")
    trial = tt.create_trial(run)
    assert trial.workers() == ["worker_0", "algo-1", "worker_2", "worker_10"]
    assert_equal(trial.tensor("x").value(0, worker="worker_10"), np.array([10.0, 11, 12]))
    merged = trial.tensor("x").reduction_values(0, worker="all")
    assert_statistics(merged, [0, 1, 2, 2, 3, 4, 10, 11, 12, 7])
    assert trial.tensor("y").reduction_values(0, worker="worker_2") == {"std": 2}
    with pytest.raises(ValueError, match="cannot be merged"):
        trial.tensor("y").reduction_value(0, "std", worker="all")
    with pytest.raises(LookupError, match="the run has std"):
        trial.tensor("y").reduction_value(0, "mean")


def test_a_live_run_is_followed(run):
    write(run / "claim.smd", b"")
    trial = tt.create_trial(run)
    assert trial.steps() == []
    with pytest.raises(TimeoutError):
        trial.wait_for_steps([0], timeout=0)

    index = write_step(run, 0, {"x": np.ones(1)})
    unpublished = index.rename(f"{index}.tmp")
    assert trial.steps() == []
    unpublished.rename(index)
    tensor = trial.tensor("x")
    write_collections(run, mine=["^[xy]$"])
    write_step(run, 1500, {}, shapes={"y": [2, 4]})
    assert trial.collection("mine").tensor_names == ["x", "y"]
    assert trial.tensor("y").shape(1500) == (2, 4)

    write_step(run, 500, {"x": np.zeros(1)})  # Out of order, as when the run is being copied.
    assert tensor.values() == {0: 1, 500: 0}
    assert tensor.value(500) == 0
    finish(run)
    with pytest.raises(LookupError, match="ended before"):
        trial.wait_for_steps([1501])


def test_a_run_that_fell_silent_is_dead(run):
    index = write_step(run, 0, {"x": np.ones(1)})
    for folder in (run, index.parent):
        os.utime(folder, (1e9, 1e9))
    trial = tt.create_trial(run)
    with pytest.raises(LookupError, match="died before"):
        trial.wait_for_steps([1])
    assert [finding.rule for finding in trial.check()] == ["stalled_training"]


def test_no_mode_is_made_up_for_a_step_that_was_not_saved(run):
    for step, (mode, number) in {0: ("TRAIN", 0), 4: ("TRAIN", 4), 9: ("EVAL", 2)}.items():
        write_step(run, step, {"x": np.ones(1)}, mode=mode, mode_step=number)
    trial = tt.create_trial(run)
    assert (trial.mode(3), trial.mode_step(3)) == (tt.modes.TRAIN, 3)
    with pytest.raises(LookupError):
        trial.mode(7)


@pytest.fixture
def faulty(run):
    """Modeless, as most of smdebug's runs are, and with an evaluation between its steps."""
    rng = np.random.default_rng(0)
    for step in range(0, 200, 20):
        values = {
            "Net_fc.weight": rng.normal(0, 30, (4, 8)).astype(np.float32),
            "relu_output_0": np.zeros((16, 4), np.float32),
            "MSELoss_output_0": np.float32(2),
            **reduced("gradient/Net_fc.weight", abs_mean=1e-12),
            **reduced("head_output_0", min=-1, max=10 ** (step / 20)),
        }
        write_step(run, step, values)
    write_step(run, 10, {"MSELoss_output_0": np.float32(2)}, mode="EVAL", mode_step=0)
    finish(run)
    return run


def test_the_rules_judge_modeless_steps_and_loose_reductions(faulty):
    findings = {finding.rule: finding for finding in tt.create_trial(faulty).check()}
    assert {rule: (finding.tensor, finding.step) for rule, finding in findings.items()} == {
        "poor_weight_initialization": ("Net_fc.weight", 0),
        "exploding_tensor": ("head_output_0", 100),
        "dead_relu": ("relu_output_0", 0),
        "all_zero": ("relu_output_0", 0),
        "vanishing_gradient": ("gradient/Net_fc.weight", 0),
        "loss_not_decreasing": ("MSELoss_output_0", 0),
    }
    assert {finding.mode for finding in findings.values()} == {GLOBAL}


def test_the_command_reads_it_and_writes_nothing_into_it(faulty, tmp_path, monkeypatch):
    monkeypatch.chdir(faulty / "index")
    files = sorted(faulty.rglob("*"))
    assert as_json("ls", faulty)["steps"]["global"] == {"saved": 11, "first": 0, "last": 180}
    assert "1e+09" in tensortap("show", faulty, "head_output_0").stdout
    assert "relu_output_0" in tensortap("show", faulty, "--mode", "global").stdout
    assert "dead_relu" in tensortap("check", faulty, status=1).stdout
    tensortap("report", faulty)
    tensortap("export", faulty, "--csv", "--npz", "--parquet", "--tensorboard")
    assert sorted(faulty.rglob("*")) == files
    assert "dead since global step 0" in (tmp_path / "run-report.html").read_text()
    events = EventAccumulator(str(tmp_path / "run-tensorboard/global/max")).Reload()
    points = events.Scalars("outputs/reductions/head_output_0/worker_0")
    assert [(p.step, p.value, p.wall_time) for p in points] == [
        (20 * power, 10**power, 1e9 + 20 * power) for power in range(10)
    ]


def test_diff_compares_two_old_runs(tmp_path):
    assert tt.diff(SAMPLE, SAMPLE) is None
    for name, last in [("a", 1), ("b", 2)]:
        for step, number in enumerate([1, last]):
            write_step(tmp_path / name, step, reduced("x", mean=number))
    difference = tt.diff(tmp_path / "a", tmp_path / "b")
    assert (difference.tensor, difference.step) == ("x", 1)


META = {"mode": "TRAIN", "mode_step": 1}


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (b'{"meta": {"mo', "no JSON object"),
        (b"[" * 1_000_000, "nested over 32 deep"),
        ({"meta": {"mode": "TRAIN"}}, "lacks the key 'mode_step'"),
        ({"meta": {**META, "mode_step": -1}}, "no count"),
        ({"meta": META, "shape_payload": [{"tensorname": "x" * 4097}]}, "over 4096 bytes"),
        ({"meta": META, "shape_payload": [{"tensorname": "x", "shape": [1] * 65}]}, "dimensions"),
        (None, "over 64 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_index_costs_its_step_and_is_named(run, index, cause):
    paths = [write_step(run, step, {"x": np.ones(1)}) for step in range(3)]
    write(paths[1], index) if index else os.truncate(paths[1], 1 << 32)
    with pytest.warns(tt.TensortapWarning, match=f"000000000001_worker_0.json.*{cause}"):
        assert tt.create_trial(run).tensor("x").values() == {0: 1, 2: 1}


def test_an_index_cannot_point_past_its_file_or_at_another_tensor(run):
    for step, change in enumerate([{"length": 1 << 50}, {"start_idx": 1 << 50}, {"start_idx": 0}]):
        path = write_step(run, step + 1, {"w": np.zeros(1), "x": np.ones(1)})
        index = json.loads(path.read_text())
        index["tensor_payload"][1] |= change
        write(path, index)
        with pytest.raises(OSError, match=r"'x' at GLOBAL step .*tfevents, is damaged"):
            tt.create_trial(run).tensor("x").value(step + 1)


def test_an_event_file_that_is_cut_at_any_byte_or_gone_costs_only_its_values(run):
    for step in range(2):
        write_step(run, step, {"x": np.full(3, step + 5.0)})
    events, _ = sorted(run.glob("events/*/*"))
    for size in [*reversed(range(events.stat().st_size)), None]:
        events.unlink() if size is None else os.truncate(events, size)
        with pytest.warns(tt.TensortapWarning, match="step 0.*is damaged"):
            values = tt.create_trial(run).tensor("x").values()
        assert {step: value.tolist() for step, value in values.items()} == {1: [6, 6, 6]}


def test_a_pattern_cannot_stall_the_reader(run):
    name = "a" * 500
    write_step(run, 0, {name: np.ones(1)})
    write_collections(run, slow=["(a*)*b"], huge=["(a{999}){999}", "(" * 4000], fine=["^(?!.*b)a"])
    with pytest.warns(tt.TensortapWarning, match="cannot be used"):
        assert list(tt.create_trial(run).collections()) == ["fine"]


def test_a_pattern_that_exceeds_its_limit_does_not_stop_the_reader(run):
    write_step(run, 0, {"a" * 40 + "!": np.ones(1)})
    write_collections(run, slow=[r"^(a+)+\1$"], counted=["a{40}(?<=a)!"])
    assert list(tt.create_trial(run).collections()) == ["counted"]


def test_a_copy_without_the_index_is_refused(run):
    shutil.copytree(SAMPLE, run, ignore=shutil.ignore_patterns("index"))
    with pytest.raises(LookupError, match="without its folder 'index'"):
        tt.create_trial(run)


def test_a_run_of_ours_in_the_same_folder_comes_first(run):
    shutil.copytree(SAMPLE, run)
    with tt.Hook(run) as hook:
        hook.save_scalar("new", 1)
    assert tt.create_trial(run).tensor_names() == ["new"]
