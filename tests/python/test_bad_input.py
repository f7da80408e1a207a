"""Each mistake raises, names its cause, and destroys nothing."""

import os

import pytest
import torch
from support import mlp, run_python, train

import tensortap as tt


@pytest.fixture
def old_run(run):
    """A folder with a run and a file of the user's. They must be unchanged after the test."""
    with tt.Hook(run) as hook:
        hook.save_scalar("x", 1)
    (run / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in run.iterdir()}
    yield run
    assert {path: path.read_bytes() for path in run.iterdir()} == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tt.ReductionConfig(["maen"]), "'maen'.*Did you mean 'mean'"),
        (lambda: tt.ReductionConfig(["quantile101"]), "quantile101"),
        (lambda: tt.ReductionConfig(), "asks for nothing"),
        (lambda: tt.ReductionConfig([max]), "must be a string"),
        (lambda: tt.ReductionConfig(save_shape="false"), "True or False"),
        (lambda: tt.SaveConfig(save_interval=0), "save_interval must be 1 or more, not 0"),
        (lambda: tt.SaveConfig(save_interval=2.5), "whole number, not 2.5"),
        (lambda: tt.SaveConfig(save_interval=10**30), "below 2"),
        (lambda: tt.SaveConfig(save_steps=[1, -1]), "0 or more, not -1"),
        (lambda: tt.SaveConfig(start_step=5, end_step=5), "above start_step"),
        (lambda: tt.SaveConfig(mode_save_configs={"eval": 5}), "must be a tensortap.SaveConfig"),
        (lambda: tt.Collection("mine", "(unclosed"), r"bad regex '\(unclosed'"),
        (lambda: tt.Collection(""), "is empty"),
    ],
)
def test_a_bad_config_raises_when_it_is_made(make, message):
    with pytest.raises(tt.TensortapError, match=message) as caught:
        make()
    assert isinstance(caught.value, ValueError | TypeError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wach": False}, "no option 'wach'. Did you mean 'watch'"),
        ({"start_step": 5}, r"save_config=tensortap.SaveConfig\(start_step="),
        ({"save_interval": 0}, "save_interval must be 1 or more"),
        ({"save_interval": 5, "save_config": tt.SaveConfig(start_step=1)}, "both set the schedule"),
        ({"save_config": 10}, "must be a tensortap.SaveConfig, not 10"),
        ({"include_regex": ["ok", "[bad"]}, r"bad regex '\[bad'"),
        ({"include_workers": "two"}, "'all' or 'one', not 'two'"),
        ({"on_nonfinite": "ignore"}, "'warn' or 'raise' or 'skip' or a function"),
        ({"on_spike": False}, "or a function, or None"),
        ({"log": "wandb"}, "such as wandb.log"),
        ({"max_snapshots": 0}, "max_snapshots must be 1 or more"),
        ({"snapshot": True, "watch": False}, "snapshot needs the watch"),
        ({"on_spike": "skip"}, "Pass optimizer too"),
        ({"max_queue_bytes": 0}, "max_queue_bytes must be 1 or more"),
        ({"resume_from_step": 3}, "Set only one"),
        ({"optimizer": "adam"}, "must be a torch.optim.Optimizer"),
        ({"scaler": torch.amp.GradScaler("cpu")}, "Pass optimizer too"),
    ],
)
def test_a_bad_option_raises_before_anything_is_overwritten(old_run, options, message):
    with pytest.raises(tt.TensortapError, match=message):
        tt.attach(mlp(), old_run, overwrite=True, **options)


def test_a_model_that_is_no_module_raises_before_anything_is_overwritten(old_run):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        tt.attach("model", old_run, overwrite=True)


def test_an_unknown_collection_raises_at_the_first_step_and_overwrites_nothing(old_run):
    model = mlp()
    with (
        pytest.raises(ValueError, match=r"'gradient'.*Did you mean 'gradients'"),
        tt.attach(model, old_run, include_collections=["gradient"], overwrite=True),
    ):
        train(model, 1)


def test_an_unknown_collection_raises_at_close_if_no_step_came(run):
    hook = tt.Hook(run, include_collections=["wieghts"])
    with pytest.raises(ValueError, match="Did you mean 'weights'"):
        hook.close()


def test_a_folder_that_holds_a_run_is_refused(old_run):
    with pytest.raises(FileExistsError, match=r"already holds a run.*overwrite"):
        tt.Hook(old_run)


def test_a_second_writer_is_refused_even_with_overwrite(run):
    with tt.Hook(run) as first:
        first.save_scalar("x", 1)
        with pytest.raises(FileExistsError, match="another hook is writing worker_0"):
            tt.Hook(run, overwrite=True)
    assert tt.create_trial(run).tensor_names() == ["x"]


def test_overwrite_removes_only_this_workers_files(run, monkeypatch):
    for rank in ("1", "0"):
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("WORLD_SIZE", "2")
        with tt.Hook(run) as hook:
            hook.save_scalar(f"from {rank}", 1)
    mine = [run / name for name in ("model.pt", "worker_0.log", "worker_0.000000.tensortap.bak")]
    for path in mine:
        path.write_text("mine")
    with tt.Hook(run, overwrite=True) as hook:
        hook.save_scalar("new", 1)
    assert all(path.read_text() == "mine" for path in mine)
    assert sorted(tt.create_trial(run).tensor_names()) == ["from 1", "new"]


@pytest.mark.parametrize(
    ("folder", "message"),
    [("file", "cannot create the folder"), ("file/below", "Not a directory")],
)
def test_a_file_in_the_way_is_named_and_kept(tmp_path, folder, message):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(OSError, match=message):
        tt.Hook(tmp_path / folder, overwrite=True)
    assert (tmp_path / "file").read_text() == "mine"


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    tmp_path.chmod(0o555)
    result = run_python(
        """
        import os, sys, tensortap as tt
        tt.Hook("unused", dry_run=True)  # Imports all that is needed.
        if os.getuid() == 0:
            os.setuid(65534)
        tt.Hook(sys.argv[1])
        """,
        tmp_path,
    )
    assert "Permission denied. Choose an out_dir that can be written" in result.stderr
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("folder", ["", "ftp://host/run", None])
def test_out_dir_must_be_a_folder_or_a_bucket(folder):
    with pytest.raises(tt.TensortapError, match="out_dir"):
        tt.Hook(folder)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda hook: hook.save_tensor("x", "text"), "'x', a str, is no tensor"),
        (lambda hook: hook.save_tensor("x", None), "is no tensor"),
        (lambda hook: hook.save_tensor("x", {"a": 1}), "a dict, is no tensor"),
        (lambda hook: hook.save_tensor("x", [[1], [2, 3]]), "is no tensor"),
        (lambda hook: hook.save_tensor("x", 1, collections=[]), "is empty"),
        (lambda hook: hook.save_tensor(torch.ones(1), "x"), "name must be a string"),
        (lambda hook: hook.save_tensor("x" * 5000, 1), "Shorten it"),
        (lambda hook: hook.save_tensor("\ud800", 1), "valid Unicode"),
        (lambda hook: hook.save_scalar("x", [1, 2]), "takes one element.*save_tensor"),
        (lambda hook: hook.set_mode(tt.modes.GLOBAL), "only for reading"),
        (lambda hook: hook.register_loss(torch.nn.functional.mse_loss), "save_scalar"),
        (lambda hook: hook.add_collection("weights"), "must be a tensortap.Collection"),
        (lambda hook: setattr(hook.get_collection("weights"), "include_regex", "("), "bad regex"),
    ],
)
def test_a_bad_call_raises_and_recording_goes_on(run, call, message):
    with tt.Hook(run) as hook:
        hook.save_scalar("before", 1)
        with pytest.raises(tt.TensortapError, match=message):
            call(hook)
        hook.save_scalar("after", 2)
    assert tt.create_trial(run).tensor_names(step=0) == ["before", "after"]


def test_a_closed_hook_says_so(run):
    hook = tt.Hook(run)
    hook.close()
    with pytest.raises(tt.TensortapError, match="is closed"):
        hook.save_scalar("x", 1)
