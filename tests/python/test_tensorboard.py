"""TensorBoard events, live and afterwards, read back by the real TensorBoard."""

import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from support import EVERY_STEP, RAW, TEN, PlainHooks, mlp, reference, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.tensorflow_stub import pywrap_tensorflow

import tensortap as tt
from tensortap._reporters.export import export_tensorboard

WEIGHT = "weights/reductions/0.weight/worker_0"


def event_files(folder):
    return sorted(folder.rglob("*tfevents*"))


def load(folder):
    """By run folder and tag, the (step, value) pairs in the order of the files."""
    curves = defaultdict(dict)
    for path in {file.parent for file in event_files(folder)}:
        events = EventAccumulator(str(path), {"scalars": 0, "histograms": 0}).Reload()
        name = path.relative_to(folder).as_posix()
        for tag in events.Tags()["scalars"]:
            curves[name][tag] = [(e.step, e.value) for e in events.Scalars(tag)]
        for tag in events.Tags()["histograms"]:
            curves[name][tag] = [(e.step, e.histogram_value) for e in events.Histograms(tag)]
    return dict(curves)


def steps_of(curve):
    return [step for step, _ in curve]


def record(run, steps=3, **options):
    model = mlp()
    with tt.attach(model, run, **{"save_config": EVERY_STEP, **options}) as hook:
        for _ in range(steps):
            hook.save_scalar("loss", train(model, 1)[0])
            hook.step()


def assert_same_as_an_export(run, folder):
    export_tensorboard(tt.create_trial(run), run.parent / "afterwards")
    # As text, since NaN equals nothing.
    live, afterwards = (
        {
            (name, tag): repr(curve)
            for name, tags in load(path).items()
            for tag, curve in tags.items()
        }
        for path in (folder, run.parent / "afterwards")
    )
    assert live == afterwards


def test_reductions_share_a_tag_and_agree_with_numpy(run):
    model = mlp()
    plain = PlainHooks(model)
    config = tt.ReductionConfig([*TEN, "quantile25", "histogram", "abs_histogram"])
    with tt.attach(model, run, export_tensorboard=True, reduction_config=config) as hook:
        [loss] = train(model, 1)
        hook.save_scalar("loss", loss)
        model.eval()(torch.ones(3, 4))
        hook.save_scalar("accuracy", 0.25)

    curves = load(run / "tensorboard")
    output = plain.seen["1_0/output_0"]
    for name, expected in (reference(output) | {"quantile25": np.quantile(output, 0.25)}).items():
        curve = curves[f"train/{name}"]["outputs/reductions/1_0/output_0/worker_0"]
        assert curve == [(0, pytest.approx(expected, rel=1e-5))], name
    assert curves["train"]["losses/loss"] == [(0, loss)]
    assert curves["eval"]["scalars/accuracy"] == [(0, 0.25)]
    groups = {tag.split("/")[0] for tag in curves["train/min"]}
    assert groups == {"weights", "biases", "outputs", "gradients", "activation_gradients"}

    weight = model[0].weight.detach().double().numpy()
    for tag, values in (("weights/0.weight", weight), ("weights/abs/0.weight", np.abs(weight))):
        [(_, histogram)] = curves["train"][tag]
        counts, _ = np.histogram(values, [histogram.min, *histogram.bucket_limit])
        assert histogram.bucket == counts.tolist()
        assert (histogram.num, histogram.max) == (32, values.max())
        assert histogram.sum == pytest.approx(values.sum(), abs=1e-5)
        assert histogram.sum_squares == pytest.approx(np.square(values).sum(), rel=1e-5)
    assert_same_as_an_export(run, run / "tensorboard")


def test_checksums_are_true(run):
    record(run, 1, export_tensorboard=True)
    for path in event_files(run):
        data, records = path.read_bytes(), 0
        while data:
            end = 12 + int.from_bytes(data[:8], "little")
            for part, stored in ((data[:8], data[8:12]), (data[12:end], data[end : end + 4])):
                assert pywrap_tensorflow.masked_crc32c(part) == int.from_bytes(stored, "little")
            data, records = data[end + 4 :], records + 1
        assert records > 1


def test_raw_values_are_reduced_and_names_stay_text(run, tmp_path):
    name = "../../<b>é x"
    with tt.Hook(run, tensorboard_dir=tmp_path / "board", reduction_config=RAW) as hook:
        hook.save_tensor(name, [1.0, float("nan"), float("inf"), -3.0], collections="../mine")
        hook.save_tensor("empty", np.zeros(0))
        hook.step()
        assert hook.flush()
        curves = load(tmp_path / "board")

    tag = f"../mine/reductions/{name}/worker_0"
    found = {
        reduction: curves[f"train/{reduction}"][tag] for reduction in ("min", "isnan", "isinf")
    }
    assert found == {"min": [(0, -3)], "isnan": [(0, 1)], "isinf": [(0, 1)]}
    assert list(curves["train"]) == [f"../mine/{name}"]
    assert set(curves) == {"train", *(f"train/{reduction}" for reduction in TEN)}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["board", "run"]
    assert_same_as_an_export(run, tmp_path / "board")


def test_nothing_is_exported_unless_asked(run):
    record(run)
    record(run.parent / "dry", export_tensorboard=True, dry_run=True)
    assert not (run / "tensorboard").exists()
    assert not (run.parent / "dry").exists()


def test_the_steps_that_the_watch_adds_come_in_order(run):
    model = mlp()
    alarms = []
    options = {"save_config": tt.SaveConfig(save_interval=10), "on_nonfinite": alarms.append}
    with tt.attach(model, run, export_tensorboard=True, **options) as hook:
        for step in range(21):
            model.zero_grad()
            model(torch.full((3, 4), float("nan") if step == 13 else 1.0)).sum().backward()
            hook.step()
            hook.flush()
        curve = load(run / "tensorboard")["train/isnan"]["outputs/reductions/0_0/output_0/worker_0"]
    assert curve == [
        (0, 0),
        *((step, 0) for step in range(6, 13)),
        (13, 24),
        *((step, 0) for step in (14, 15, 16, 17, 20)),
    ]
    assert_same_as_an_export(run, run / "tensorboard")


@pytest.mark.parametrize("exported_before", [True, False])
def test_a_resume_hides_the_abandoned_steps(run, exported_before):
    record(run, 6, export_tensorboard=exported_before)
    record(run, 2, export_tensorboard=True, resume_from_step=2)
    assert steps_of(load(run / "tensorboard")["train"]["losses/loss"]) == [0, 1, 2, 3]
    assert_same_as_an_export(run, run / "tensorboard")


def test_a_resume_in_another_out_dir_continues_the_curves(tmp_path):
    record(tmp_path / "a", 2, tensorboard_dir=tmp_path / "board")
    record(tmp_path / "b", 2, tensorboard_dir=tmp_path / "board", resume_from_step=2)
    assert steps_of(load(tmp_path / "board")["train/min"][WEIGHT]) == [0, 1, 2, 3]


@pytest.mark.parametrize("exports", [True, False])
def test_overwrite_removes_only_this_workers_events(run, monkeypatch, exports):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in ("1", "0"):
        monkeypatch.setenv("RANK", rank)
        record(run, 3, export_tensorboard=True)
    foreign = run / "tensorboard/train/events.out.tfevents.1.host"
    foreign.touch()
    record(run, 1, export_tensorboard=exports, overwrite=True)

    curves = load(run / "tensorboard")
    assert foreign.exists()
    assert steps_of(curves["train/min"].get(WEIGHT, [])) == ([0] if exports else [])
    assert steps_of(curves["train/min"]["weights/reductions/0.weight/worker_1"]) == [0, 1, 2]
    assert steps_of(curves["train"]["losses/loss/worker_1"]) == [0, 1, 2]
    if exports:
        assert_same_as_an_export(run, run / "tensorboard")


def test_earlier_events_are_a_refusal(run, tmp_path):
    board = tmp_path / "board"
    record(run, tensorboard_dir=board)
    before = load(board)
    with pytest.raises(FileExistsError, match="events of another run"):
        record(tmp_path / "other", tensorboard_dir=board, overwrite=True)
    record(tmp_path / "other")
    with pytest.raises(FileExistsError, match="events of another run"):
        export_tensorboard(tt.create_trial(tmp_path / "other"), board)
    shutil.rmtree(run)
    with pytest.raises(FileExistsError, match="set overwrite"):
        record(run, tensorboard_dir=board)
    assert load(board) == before


def test_a_second_export_replaces_the_first_also_after_a_move(run):
    record(run, export_tensorboard=True)
    moved = run.rename(run.parent / "moved")
    trial, calls = tt.create_trial(moved), []
    export_tensorboard(trial, moved / "tensorboard", lambda *call: calls.append(call))
    assert steps_of(load(moved / "tensorboard")["train/min"][WEIGHT]) == [0, 1, 2]
    total = len(trial.tensor_names())
    assert calls == [(done + 1, total) for done in range(total)]


def test_an_interrupted_export_leaves_the_earlier_events(run):
    def interrupt(done, total):
        raise KeyboardInterrupt

    record(run, export_tensorboard=True)
    before = event_files(run)
    with pytest.raises(KeyboardInterrupt):
        export_tensorboard(tt.create_trial(run), run / "tensorboard", interrupt)
    assert event_files(run) == before


def test_an_export_leaves_live_events_alone(run):
    with tt.Hook(run, export_tensorboard=True) as hook:
        with pytest.raises(tt.TensortapError, match="are being written"):
            export_tensorboard(tt.create_trial(run), run / "tensorboard")
        hook.save_scalar("loss", 2)
    assert load(run / "tensorboard") == {"train": {"losses/loss": [(0, 2)]}}


def test_a_folder_that_cannot_be_written_raises_and_destroys_nothing(run, tmp_path):
    record(run, export_tensorboard=True)
    (tmp_path / "file").write_text("mine")
    before = load(run / "tensorboard")
    with pytest.raises(OSError, match="folder for TensorBoard that can be written"):
        tt.Hook(run, overwrite=True, tensorboard_dir=tmp_path / "file/board")
    with pytest.raises(OSError, match="folder for TensorBoard that can be written"):
        export_tensorboard(tt.create_trial(run), tmp_path / "file")
    assert tt.create_trial(run).steps() == [0, 1, 2]
    assert load(run / "tensorboard") == before
    assert (tmp_path / "file").read_text() == "mine"


def test_a_fault_of_the_export_does_not_cost_the_run(run):
    (run / "tensorboard").mkdir(parents=True)
    (run / "tensorboard/train").touch()
    with pytest.warns(tt.TensortapWarning, match="export has stopped.*tensortap export") as caught:
        record(run, 5, export_tensorboard=True)
    assert len(caught) == 1
    assert tt.create_trial(run).tensor("0.weight").steps() == [0, 1, 2, 3, 4]


def test_max_bytes_counts_the_events(run):
    with pytest.warns(tt.TensortapWarning, match="max_bytes"):
        record(run, 30, export_tensorboard=True, max_bytes=150_000)
    assert 100_000 < sum(f.stat().st_size for f in run.rglob("*") if f.is_file()) <= 150_000
    assert steps_of(load(run / "tensorboard")["train/min"][WEIGHT]) == tt.create_trial(run).steps()


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((4, 1, 4), {"default/labels": [0, 2], "default/labels/scalar": [1]}),
        ((1, 4, 1), {"default/labels": [0, 2], "default/labels/histogram": [1]}),
    ],
)
def test_no_tag_holds_both_scalars_and_histograms(run, sizes, expected):
    with tt.Hook(run, export_tensorboard=True) as hook:
        for size in sizes:
            hook.save_tensor("labels", torch.arange(size))
            hook.step()
    curves = load(run / "tensorboard")["train"]
    assert {tag: steps_of(curve) for tag, curve in curves.items()} == expected
    assert_same_as_an_export(run, run / "tensorboard")
