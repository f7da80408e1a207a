"""smdebug's settings, and its JSON file."""

import json

import pytest
from support import mlp, train

import tensortap as tt
import tensortap.smdebug.pytorch as smd
from tensortap.smdebug.core.json_config import CONFIG_FILE_PATH_ENV_STR
from tensortap.smdebug.exceptions import SMDebugError

TRAIN, EVAL, PREDICT, GLOBAL = smd.modes


@pytest.fixture(autouse=True)
def _no_hook():
    smd.del_hook()
    yield
    if hook := smd.get_hook():
        hook.close()


@pytest.fixture
def write(run, tmp_path):
    def to_file(hook=None, own=None, encoding="utf-8", newline="\n", **top):
        collections = [{"CollectionName": "weights", "CollectionParameters": own}]
        config = {"HookParameters": hook, "CollectionConfigurations": collections}
        path = tmp_path / "config.json"
        text = json.dumps({"LocalPath": str(run)} | config | top, indent=2)
        path.write_text(text, encoding, newline=newline)
        return path

    return to_file


AS_TEXT = {
    "save_interval": "4",
    "save_steps": "1, 2,",
    "include_regex": r"^1_output, ^\d{1,2}_input_0",
    "reductions": "min, abs_l2_norm",
    "save_raw_tensor": "true",
    "save_all": "False",
}
AS_JSON = {
    "save_interval": 4.0,
    "save_steps": [1, "2"],
    "end_step": None,
    "include_regex": ["^1_output", r"^\d{1,2}_input_0"],
    "reductions": ["min", "abs_l2_norm"],
    "save_raw_tensor": True,
    "save_all": False,
}


@pytest.mark.parametrize("parameters", [AS_TEXT, AS_JSON])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_as_people_save_it(write, run, parameters, encoding, newline):
    model, hook = mlp(), smd.Hook.create_from_json_file(write(parameters, None, encoding, newline))
    hook.register_module(model)
    train(model, 6)
    trial = smd.create_trial(run)
    assert trial.steps() == [0, 1, 2, 4]
    inputs, weights = [f"{i}_input_0" for i in "012"], [f"Sequential_{i}.weight" for i in "02"]
    assert trial.tensor_names() == sorted(["1_output_0", *inputs, *weights])
    assert set(trial.tensor("1_output_0").reduction_values(0)) == {("min", False), ("l2", True)}
    assert trial.tensor("1_output_0").value(0).shape == (3, 8)


def test_the_nearest_key_wins(write):
    of_hook = {"save_interval": 2, "train.save_interval": 3, "eval.start_step": 5, "end_step": 50}
    own = {"end_step": 60, "train.end_step": 70, "predict.save_interval": 4, "include_regex": "w"}
    hook = smd.Hook.create_from_json_file(write(of_hook, own))
    weights = hook.get_collection("weights")
    assert weights.save_config.mode_save_configs == {
        TRAIN: smd.SaveConfigMode(3, 0, 70),
        EVAL: smd.SaveConfigMode(2, 5, 60),
        PREDICT: smd.SaveConfigMode(4, 0, 60),
        GLOBAL: smd.SaveConfigMode(2, 0, 60),
    }
    assert weights.include_regex == ["^(?!gradient).*weight", "w"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"hook": {"save_interval": "ten"}}, "HookParameters: save_interval must be a whole"),
        ({"hook": {"eval.save_interval": 0}}, "eval.save_interval must be 1 or more"),
        ({"hook": {"save_all": "maybe"}}, "save_all must be true or false"),
        ({"hook": {"include_regex": "a,("}}, "include_regex: bad regex"),
        ({"hook": {"include_regex": 5}}, "include_regex must be a string"),
        ({"hook": []}, "HookParameters must hold keys"),
        ({"own": {"save_steps": "1;2"}}, "of 'weights': save_steps must be a whole number"),
        ({"own": {"reductions": "min,l3_norm"}}, "reductions cannot hold 'l3_norm'"),
        ({"CollectionConfigurations": [{"Name": "a"}]}, r"\[0\] needs a CollectionName"),
        ({"CollectionConfigurations": {}}, "CollectionConfigurations must be a list"),
        ({"LocalPath": 5}, "LocalPath must be a string"),
    ],
)
def test_a_mistake_is_named_with_its_key(write, run, given, message):
    with pytest.raises(SMDebugError, match=message):
        smd.get_hook(write(**given), create_if_not_exists=True)
    assert not run.exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"hook": {"save_intreval": 1}}, "'save_intreval' of HookParameters.*'save_interval'"),
        ({"hookparameters": {}}, "Did you mean 'HookParameters'"),
        ({"own": {"save_shape": True}}, "save_shape of .* counts only beside"),
        ({"S3OutputPath": "s3://bucket"}, "S3OutputPath is ignored"),
    ],
)
def test_a_key_without_effect_is_named(write, given, message):
    with pytest.warns(tt.TensortapWarning, match=message):
        smd.Hook.create_from_json_file(write(**given))


def test_broken_json_and_an_unknown_url_are_explained(write):
    with pytest.raises(ValueError, match=r"LocalPath must be a folder, or begin with s3://"):
        smd.Hook.create_from_json_file(write(LocalPath="ftp://host/run"))
    path = write()
    path.write_text('{\n"LocalPath": }')
    with pytest.raises(SMDebugError, match=r"config\.json.*line 2"):
        smd.Hook.create_from_json_file(path)


def test_get_hook(write, run, tmp_path, monkeypatch):
    monkeypatch.setenv(CONFIG_FILE_PATH_ENV_STR, str(tmp_path / "config.json"))
    assert smd.get_hook(create_if_not_exists=True) is None
    write()
    assert smd.get_hook() is None
    hook = smd.get_hook(create_if_not_exists=True)
    assert hook.out_dir == str(run)
    assert smd.get_hook(create_if_not_exists=True) is hook
    with monkeypatch.context() as patch:
        patch.setenv("USE_SMDEBUG", "False")
        assert smd.get_hook() is None
    smd.del_hook()
    assert smd.get_hook() is None
    smd.set_hook(hook)
    assert smd.get_hook() is hook


def test_a_job_takes_its_tensorboard_folder_from_another_file(write, tmp_path, monkeypatch):
    (tmp_path / "board.json").write_text(json.dumps({"LocalPath": str(tmp_path / "board")}))
    monkeypatch.setenv("TRAINING_JOB_NAME", "job")
    monkeypatch.setenv("TENSORBOARD_CONFIG_FILE_PATH", str(tmp_path / "board.json"))
    assert smd.Hook.create_from_json_file(write()).tensorboard_dir == str(tmp_path / "board")


def test_settings_compare_by_value_and_survive_json():
    schedule = smd.SaveConfig({EVAL: smd.SaveConfigMode("7", 2, 9, [1])})
    reduced = smd.ReductionConfig(["min"], ["max"], ["l1"], ["l2"], save_shape=True)
    assert reduced.to_json_dict()["reductions"] == "min,l1_norm,abs_max,abs_l2_norm"
    collection = smd.Collection("c", ["a"], ["z", "b"], reduced, schedule, save_histogram=False)
    others = smd.SaveConfig(), smd.ReductionConfig(), smd.Collection("c")
    for setting, other in zip((schedule, reduced, collection), others, strict=True):
        assert type(setting).from_json(setting.to_json()) == setting != other
