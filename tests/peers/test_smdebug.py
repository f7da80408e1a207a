"""The same scripts under smdebug 1.0.34 and under our layer. Only local folders are used."""

import importlib
import inspect
import os
import subprocess
import sys

os.environ["SMDEBUG_TRAINING_END_DELAY_REFRESH"] = "0"
os.environ["SMDEBUG_LOG_LEVEL"] = "off"

import numpy as np
import pytest
import smdebug.pytorch as real
import smdebug_scripts
import torch
from smdebug_scripts import SCRIPTS

import tensortap as tt
import tensortap.smdebug.pytorch as ours

MODES = ["TRAIN", "EVAL", "PREDICT", "GLOBAL"]


def sibling(smd, name):
    return importlib.import_module(smd.__name__.replace("pytorch", name))


def outcome(function, *arguments, **keywords):
    """The result, or the name of the exception."""
    try:
        return function(*arguments, **keywords)
    except Exception as error:
        return type(error).__name__


def summary(smd, path, **options):
    """All that a trial tells of a run's names and steps."""
    trial = smd.create_trial(str(path), **options)
    steps = trial.steps()
    told = {
        "workers": trial.workers(),
        "modes": sorted(mode.name for mode in trial.modes()),
        "names": trial.tensor_names(),
        "regex": trial.tensor_names(regex=["bias$", "output_1"]),
        "names by step": {step: trial.tensor_names(step=step) for step in steps},
        "mode steps": [(trial.mode(step).name, trial.mode_step(step)) for step in steps],
    }
    for name in list(trial.collections()):
        if members := trial.tensor_names(collection=name):
            told["collection", name] = members
    for mode in (smd.modes[name] for name in MODES):
        told[mode.name] = trial.steps(mode)
        told[mode.name, "global"] = [trial.global_step(mode, step) for step in range(25)]
        told[mode.name, "states"] = [trial.has_passed_step(step, mode).name for step in range(25)]
        for name in told["names"]:
            told[mode.name, name] = trial.tensor(name).steps(mode)
        if trial.steps(mode):
            told[mode.name, "names"] = trial.tensor_names(mode=mode)
    return told


def assert_same_values(trial, reference, names):
    for name in names:
        tensor, expected = trial.tensor(name), reference.tensor(name)
        for step in expected.steps():
            assert tensor.workers(step) == sorted(expected.workers(step))
            for worker in expected.workers(step):
                assert_same_record(tensor, expected, step, worker)


def assert_same_record(tensor, expected, step, worker):
    where = f"{tensor.name} at {step} of {worker}"
    value, wanted = (outcome(one.value, step, worker=worker) for one in (tensor, expected))
    if tensor.name == "words":
        assert list(value) == list(wanted) == ["crème"]
        return
    np.testing.assert_array_equal(value, wanted, where, strict=True)
    if (shape := outcome(expected.shape, step, worker=worker)) != "ShapeUnavailableForStep":
        assert tensor.shape(step, worker=worker) == tuple(shape), where
    stored, wanted = (one.reduction_values(step, worker=worker) for one in (tensor, expected))
    assert stored.keys() == wanted.keys(), where
    # smdebug sums in float32, so a sum is good only to a fraction of its terms' size.
    rounding = 1e-6 * float(wanted.get(("l1", False), wanted.get(("l1", True), 0)))
    for key, number in wanted.items():
        slack = rounding if key[0] in ("sum", "mean") else 1e-37
        assert stored[key].dtype == number.dtype
        assert stored[key] == pytest.approx(float(number), rel=1e-5, abs=slack), (where, key)


def record(script, smd, folder):
    torch.manual_seed(0)
    script(smd, str(folder)).close()
    return folder


@pytest.fixture(scope="module", params=SCRIPTS, ids=lambda script: script.__name__)
def runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return record(request.param, real, folder / "real"), record(
        request.param, ours, folder / "ours"
    )


def assert_reads_as(path, real_path):
    expected = summary(real, real_path)
    assert expected["names"]
    assert summary(ours, path) == expected
    trial, reference = ours.create_trial(path), real.create_trial(str(real_path))
    assert_same_values(trial, reference, expected["names"])


def test_a_script_gives_the_same_names_steps_and_values(runs):
    assert_reads_as(runs[1], runs[0])


def test_a_run_of_smdebug_reads_the_same(runs):
    assert_reads_as(runs[0], runs[0])
    listed = [smd.create_trial(str(runs[0])).collections() for smd in (ours, real)]
    mine, theirs = ({name: one.to_json_dict() for name, one in each.items()} for each in listed)
    assert mine == theirs


def test_a_range_of_steps_reads_the_same(tmp_path):
    paths = [
        record(smdebug_scripts.schedules, smd, tmp_path / smd.__name__) for smd in (real, ours)
    ]
    expected = summary(real, paths[0], range_steps=(4, 12))
    assert expected["GLOBAL"] == [4, 5, 6, 8, 9, 10, 11]
    for path in paths:
        assert summary(ours, path, range_steps=(4, 12)) == expected


def test_an_open_hook_shows_the_same_steps(tmp_path):
    seen = []
    for smd in (real, ours):
        hook = smd.Hook(str(tmp_path / smd.__name__), save_config=smd.SaveConfig(save_interval=2))
        model, criterion = smdebug_scripts.registered(hook)
        smdebug_scripts.train(hook, model, 2, criterion=criterion)
        trial = smd.create_trial(hook.out_dir)
        loss, told = trial.tensor("CrossEntropyLoss_output_0"), []
        for _ in range(5):
            smdebug_scripts.train(hook, model, 1, criterion=criterion)
            states = [trial.has_passed_step(step).name for step in range(8)]
            values = [str(outcome(lambda at: loss.value(at).shape, step)) for step in range(8)]  # noqa: B023
            told.append((trial.steps(), states, values, trial.loaded_all_steps))
        hook.close()
        seen.append(told)
    assert seen[1] == seen[0]
    assert seen[0][-1][0] == [0, 2, 4]


def test_mistakes_in_reading_raise_the_same(tmp_path):
    def ask(smd):
        trial = smd.create_trial(
            str(record(smdebug_scripts.reductions, smd, tmp_path / smd.__name__))
        )
        weight, bias = trial.tensor("Net_conv.weight"), trial.tensor("Net_conv.bias")
        return [
            outcome(trial.tensor, "nothing"),
            outcome(weight.value, 0),
            outcome(bias.value, 1),
            outcome(bias.value, 9),
            outcome(bias.value, 0, worker="worker_7"),
            outcome(bias.workers, 1),
            outcome(trial.tensor("conv_input_0").reduction_value, 0, "mean"),
            outcome(trial.wait_for_steps, [1]),
            outcome(trial.wait_for_steps, [9]),
            outcome(trial.wait_for_steps, [0], smd.modes.EVAL),
            (trial.mode(1), trial.mode_step(9), trial.mode_modestep(9)),
            (bias.prev_steps(2), bias.prev_steps(2, 1), bias.prev_steps(1)),
        ]

    assert ask(ours) == ask(real)


def test_a_rule_is_invoked_at_the_same_steps(tmp_path):
    def invoke(smd):
        rules = sibling(smd, "rules")
        trial = smd.create_trial(
            str(record(smdebug_scripts.schedules, smd, tmp_path / smd.__name__))
        )
        visits = []

        class Steep(rules.Rule):
            def set_required_tensors(self, step):
                self.req_tensors.add("^gradient.*bias", [step], should_match_regex=True)

            def invoke_at_step(self, step):
                visits.append((step, {t.name: t.value(step).max() for t in self.req_tensors.get()}))
                return step > 8

        rule = Steep(trial, "")
        return visits, [
            outcome(rules.invoke_rule, rule, 1, 12),
            outcome(rules.invoke_rule, rule),
            outcome(rules.invoke_rule, rule, raise_eval_cond=True),
        ]

    expected = invoke(real)
    assert expected[1] == [None, "NoMoreData", "RuleEvaluationConditionMet"]
    assert invoke(ours) == expected


def test_settings_have_the_same_json():
    def forms(smd):
        by_mode = smd.SaveConfig({smd.modes.EVAL: smd.SaveConfigMode("7", 2, 9, [1])})
        reduced = smd.ReductionConfig(["min"], ["max"], ["l1"], ["l2"], save_shape=True)
        collection = smd.Collection("c", ["a"], ["z", "b"], reduced, by_mode, save_histogram=False)
        return [one.to_json_dict() for one in (smd.SaveConfig(), by_mode, reduced, collection)]

    assert forms(ours) == forms(real)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        *(("pytorch", name) for name in ours.__all__ if name not in ("modes", "CollectionKeys")),
        *(("rules", name) for name in ("Rule", "RequiredTensors", "invoke_rule")),
        ("trials", "LocalTrial"),
        ("core.tensor", "Tensor"),
    ],
)
def test_arguments_have_the_same_names_order_and_defaults(module, name):
    mine, theirs = (getattr(sibling(smd, module), name) for smd in (ours, real))
    methods = [key for key in dir(mine) if not key.startswith("_") and callable(getattr(mine, key))]
    if name == "SaveConfigMode":
        methods = [key for key in methods if key not in ("to_json", "from_json")]  # Ours alone.
    pairs = [(getattr(mine, key), getattr(theirs, key)) for key in methods]
    for one, other in pairs if name == "Tensor" else [(mine, theirs), *pairs]:
        given, wanted = (inspect.signature(each).parameters for each in (one, other))
        if one.__name__ == "record_trace_events":  # It only refuses.
            continue
        # `default_values` served smdebug's other frameworks.
        assert list(given) == [key for key in wanted if key != "default_values"], one
        for key, parameter in given.items():
            if wanted[key].default is not parameter.empty:
                assert str(parameter.default) == str(wanted[key].default), (one, key)


@pytest.mark.parametrize(("include_workers", "writers"), [("all", 2), ("one", 1)])
def test_two_ranks(tmp_path, include_workers, writers):
    for package in ("smdebug", "tensortap.smdebug"):
        command = [sys.executable, smdebug_scripts.__file__, package, tmp_path / package]
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        ranks = [
            subprocess.Popen([*command, include_workers], env=variables | {"RANK": rank})
            for rank in "01"
        ]
        try:
            assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
    old_run = tmp_path / "smdebug"
    assert_reads_as(old_run, old_run)
    assert len(tt.create_trial(old_run).workers()) == writers

    # The wrapper's own input and output are those of `module`, and are not saved twice.
    reference, trial = real.create_trial(str(old_run)), ours.create_trial(tmp_path / package)
    of_wrapper = {f"DistributedDataParallel_{kind}_0" for kind in ("input", "output")}
    assert set(trial.tensor_names()) == set(reference.tensor_names()) - of_wrapper
    assert (trial.steps(), trial.workers()) == (reference.steps(), reference.workers())
    assert_same_values(trial, reference, trial.tensor_names())


def test_every_collection_key_is_there():
    keys = [
        {name: value for name, value in vars(one.CollectionKeys).items() if name.isupper()}
        for one in (real, ours)
    ]
    assert keys[0] == keys[1]
