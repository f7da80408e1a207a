"""Recording through the smdebug layer. tests/peers compares it with smdebug itself."""

import copy
import importlib
import pickle
import shutil

import numpy as np
import pytest
import torch
from support import array, assert_equal, mlp, run_python, train
from torch import nn

import tensortap as tt
import tensortap.smdebug.pytorch as smd
from tensortap.smdebug import exceptions

TRAIN, EVAL, PREDICT, GLOBAL = smd.modes


@pytest.fixture
def make_hook(run):
    hooks = []

    def make(model=None, interval=1, **options):
        options.setdefault("save_config", smd.SaveConfig(save_interval=interval))
        hooks.append(smd.Hook(run, **options))
        if model is not None:
            hooks[-1].register_module(model)
        return hooks[-1]

    yield make
    for hook in hooks:
        hook.close()


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x, mask=None):
        inner = self.fc(x)
        return self.fc(inner), {"skipped": x}, [self.fc.weight, (self.norm(inner),)]


def test_names_and_values(make_hook, run):
    model, criterion, x = Twice(), nn.MSELoss(), torch.randn(3, 4)
    hook = make_hook(model, save_all=True)
    hook.register_loss(criterion)
    output, _, (_, (normed,)) = model(x, mask=x)
    loss = criterion(output + normed, x)
    loss.backward()
    hook.close()
    inner = model.fc(x)
    expected = {
        **dict.fromkeys(["Twice_input_0", "fc_input_0", "MSELoss_input_1"], x),
        **dict.fromkeys(["fc_output_0", "fc_input_1", "norm_input_0"], inner),
        **dict.fromkeys(["fc_output_1", "Twice_output_0"], output),
        **dict.fromkeys(["norm_output_0", "Twice_output_1"], normed),
        "MSELoss_input_0": output + normed,
        "MSELoss_output_0": loss,
        **{f"Twice_{name}": value for name, value in model.named_parameters()},
        **{f"gradient/Twice_{name}": value.grad for name, value in model.named_parameters()},
    }
    trial = smd.create_trial(run)
    assert trial.tensor_names() == sorted(expected)
    for name, value in expected.items():
        assert_equal(trial.tensor(name).value(0), value)
    assert trial.tensor_names(collection="biases") == ["Twice_fc.bias", "Twice_norm.bias"]
    assert tt.create_trial(run).tensor("fc_output_1").layer == "fc"


def test_steps_count_by_mode_and_gradients_rest_outside_training(make_hook, run):
    model = mlp()
    hook = make_hook(model, include_collections=["weights", "gradients"])
    for mode in (TRAIN, TRAIN, EVAL, TRAIN, GLOBAL):
        hook.set_mode(mode)
        train(model, 1)
    hook.close()
    trial = smd.create_trial(run)
    assert [trial.mode_modestep(step) for step in trial.steps()] == [
        (TRAIN, 0),
        (TRAIN, 1),
        (EVAL, 0),
        (TRAIN, 2),
        (GLOBAL, 4),
    ]
    assert trial.modes() == [TRAIN, EVAL]
    assert trial.tensor("gradient/Sequential_0.bias").steps() == [0, 1, 3, 4]


@pytest.mark.parametrize(
    ("config", "steps"),
    [
        (None, [0, 500]),
        (smd.SaveConfig(save_steps=[3]), [0, 3, 500]),
        (smd.SaveConfigMode("100", "150", "400", [7]), [7, 200, 300]),
        (smd.SaveConfig(end_step=0, save_steps=[2, 1]), [1, 2]),
        ({EVAL: smd.SaveConfigMode(1)}, [0, 500]),
    ],
)
def test_save_steps_add_to_the_interval(make_hook, run, config, steps):
    model = nn.Identity()
    hook = make_hook(model, save_config=config, include_regex=["output"])
    for _ in range(502):
        model(torch.ones(1))
    assert smd.create_trial(run).steps() == steps
    assert [step for step in range(502) if hook.save_config.should_save_step(GLOBAL, step)] == steps


def test_a_step_is_readable_once_the_next_begins(make_hook, run):
    model = mlp()
    make_hook(model, include_collections=["weights"])
    trial = smd.create_trial(run)
    for step in range(4):
        train(model, 1)
        assert trial.steps() == list(range(step))
    with pytest.raises(exceptions.StepNotYetAvailable):
        trial.tensor("Sequential_0.weight").value(3)
    assert not trial.loaded_all_steps


def test_a_gradient_is_the_last_backward_pass_alone(make_hook, run):
    model = nn.Linear(1, 1)
    hook = make_hook(model, include_collections=["gradients"])
    for _ in range(2):
        output = model(torch.ones(1))
        output.backward(retain_graph=True)
        (3 * output).backward()
    hook.close()
    assert model.bias.grad == 8
    assert smd.create_trial(run).tensor("gradient/Linear_bias").values() == {0: [3], 1: [3]}


def test_collections_are_saved_if_included_and_each_on_its_schedule(make_hook, run):
    model, criterion = mlp(), nn.L1Loss()
    hook = make_hook(model, interval=4, include_collections=["relu", "often"])
    hook.register_loss(criterion)
    hook.get_collection("relu").add_module_tensors(model[1], inputs=True)
    hook.get_collection("left out").include("bias")
    hook.get_collection("often").tensor_names.add("L1Loss_output_0")
    hook.get_collection("often").save_config = smd.SaveConfig(save_interval=3)
    for _ in range(7):
        criterion(model(torch.ones(4)), torch.ones(2))
        hook.include_collections.append("weights")  # Too late.
    hook.close()
    trial = smd.create_trial(run)
    assert {name: trial.tensor(name).steps() for name in trial.tensor_names()} == {
        "1_input_0": [0, 4],
        "1_output_0": [0, 4],
        "L1Loss_output_0": [0, 3, 4, 6],
    }


def test_two_roots_of_one_class_each_begin_steps_and_lose_nothing(make_hook, run):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    hook = make_hook(first, save_all=True)
    hook.register_module(second)
    second(first(torch.ones(2))).sum().backward()
    hook.close()
    trial = smd.create_trial(run)
    assert_equal(trial.tensor("Linear_bias").value(0), first.bias)
    assert_equal(trial.tensor("Linear_bias").value(1), second.bias)
    both = [tt.create_trial(run).tensor(f"gradient/Linear_bias{end}") for end in ("", "#1")]
    assert [list(one.value(1)) for one in both] == [list(m.bias.grad) for m in (first, second)]


def test_own_values_stay_on_their_step_whatever_the_schedule(make_hook, run):
    model = mlp()
    hook = make_hook(model, interval=2, include_regex=["^kept"])
    hook.save_scalar("lr", 9.0)
    for step in range(3):
        hook.save_tensor("top", [step], ["a", "b"])
        train(model, 1)
        hook.save_tensor("text", ["é" * step, "no"])
        hook.save_tensor("bottom", -1)
        hook.save_tensor("bottom", step)
        hook.save_scalar("lr", step / 2)
        for name, number in (("kept", 1.0), ("kept", 2.0), ("dropped", 3.0)):
            hook.record_tensor_value(name, torch.tensor(number))
    hook.close()
    trial = smd.create_trial(run)
    values = {
        name: {step: value.tolist() for step, value in trial.tensor(name).values().items()}
        for name in trial.tensor_names()
    }
    assert values == {
        "top": {0: [0], 1: [1], 2: [2]},
        "bottom": {0: [0], 1: [1], 2: [2]},
        "text": {0: ["", "no"], 1: ["é", "no"], 2: ["éé", "no"]},
        "scalar/lr": {0: [0], 1: [0.5], 2: [1]},
        "kept_output_0": {0: 1, 2: 1},
        "kept_output_1": {0: 2, 2: 2},
    }
    assert trial.tensor_names(collection="a") == trial.tensor_names(collection="b") == ["top"]


def test_a_tensor_saved_after_a_change_of_mode_waits_for_that_mode(make_hook, run):
    model = mlp()
    hook = make_hook(model)
    train(model, 1)
    hook.set_mode(EVAL)
    for step in range(2):
        hook.save_tensor("labels", step)
        train(model, 1)
    hook.close()
    assert smd.create_trial(run).tensor("labels").values(EVAL) == {0: [0], 1: [1]}


def test_a_wrapper_for_parallel_training_shows_in_the_names(make_hook, run):
    model = nn.DataParallel(mlp()).cpu()
    hook = make_hook(model, include_collections=["biases", "relu"])
    hook.get_collection("relu").add_module_tensors(model.module[1])
    model.module(torch.ones(4))
    hook.close()
    biases = [f"DataParallel_module.{index}.bias" for index in (0, 2)]
    assert smd.create_trial(run).tensor_names() == [*biases, "module.1_output_0"]


def test_a_hooked_model_can_be_copied_and_pickled(make_hook, run):
    model, x = mlp(), torch.ones(4)
    model.hook = hook = make_hook(model, include_collections=["weights"])
    pickled = pickle.dumps(model)
    assert b"tensortap" not in pickled
    outputs = [other(x) for other in (pickle.loads(pickled), copy.deepcopy(model))]
    assert all(torch.equal(output, model(x)) for output in outputs)
    hook._cleanup()
    assert smd.create_trial(run).steps() == [0, 1]


def test_only_a_finished_run_refuses_a_new_hook(make_hook, run):
    killed = """
        import os, sys, torch, tensortap.smdebug.pytorch as smd
        hook, model = smd.Hook(sys.argv[1]), torch.nn.ReLU()
        hook.register_module(model)
        hook.save_scalar("old", 1)
        model(model(torch.ones(1)))
        smd.create_trial(sys.argv[1])
        os._exit(0)
    """
    assert run_python(killed, run).returncode == 0
    for _ in range(2):  # After the killed job, and then after a hook that is still open.
        with pytest.warns(tt.TensortapWarning, match="unfinished run"):
            make_hook()
    assert smd.create_trial(run / "unfinished-1").tensor_names() == ["scalar/old"]
    assert tt.create_trial(run / "unfinished-2").workers() == ["worker_0"]
    shutil.rmtree(run)
    hook = make_hook()
    hook.save_scalar("new", 1)
    hook.close()
    with pytest.raises(exceptions.SMDebugRuntimeError, match="holds a finished run"):
        smd.Hook(run)
    assert smd.create_trial(run).tensor_names() == ["scalar/new"]


def test_tensorboard_folders(make_hook, run, tmp_path):
    assert make_hook(dry_run=True).tensorboard_dir is None
    assert make_hook(dry_run=True, export_tensorboard=True).tensorboard_dir == f"{run}/tensorboard"
    assert not run.exists()
    model, config = mlp(), smd.ReductionConfig(["max"])
    options = {"reduction_config": config, "include_collections": ["weights", "biases"]}
    hook = make_hook(model, tensorboard_dir=tmp_path / "board", **options)
    hook.get_collection("biases").save_histogram = False
    train(model, 1)
    hook.save_scalar("lr", 0.5)
    hook.close()
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "board" / "global")).Reload()
    assert events.Tags()["histograms"] == [f"weights/Sequential_{i}.weight" for i in (0, 2)]
    assert [events.Scalars(tag)[0].value for tag in events.Tags()["scalars"]] == [0.5]


def test_reductions_are_numpys_and_show_nan_and_inf(make_hook, run):
    ops, norms = ["min", "max", "mean", "std", "variance", "sum", "prod"], ["l1", "l2"]
    model = nn.Identity()
    config = smd.ReductionConfig(ops, ops, norms, norms)
    hook = make_hook(model, reduction_config=config, include_collections=["raw", "reduced"])
    hook.get_collection("reduced").include("output")
    raw = smd.ReductionConfig(save_raw_tensor=True)
    hook.add_collection(smd.Collection("raw", "input", reduction_config=raw))
    inputs = [torch.tensor([[1, -2], [3, last]]) for last in (0.5, np.nan, -np.inf)]
    for x in inputs:
        model(x)
    hook.close()

    trial = smd.create_trial(run)
    functions = {op: getattr(torch, op.removesuffix("iance")) for op in ops}
    functions |= {"l1": lambda x: x.abs().sum(), "l2": lambda x: x.square().sum().sqrt()}
    for step, x in enumerate(inputs):
        stored = trial.tensor("Identity_output_0").reduction_values(step)
        assert stored.keys() == {(op, absolute) for op in functions for absolute in (False, True)}
        for (op, absolute), value in stored.items():
            expected = array(functions[op](x.abs() if absolute else x))
            computed = trial.tensor("Identity_input_0").reduction_value(step, op, abs=absolute)
            np.testing.assert_allclose(computed, expected, 1e-6, err_msg=op)
            is_unknown = step == 2 and op in ops and (not absolute or op == "prod")
            np.testing.assert_allclose(value, np.nan if is_unknown else expected, 1e-6, err_msg=op)
    assert trial.tensor("Identity_input_0").reduction_values(0) == {}


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda hook: smd.Hook(), "Value", "out_dir is required"),
        (lambda hook: smd.Hook("ftp://host/run"), "Value", "begin with s3://"),
        (lambda hook: smd.create_trial(" ftp://host/run"), "Value", "begin with s3://"),
        (lambda hook: smd.create_trial(hook.out_dir, profiler=True), "NotImplemented", "profiler"),
        (lambda hook: hook.record_trace_events(0), "NotImplemented", "profiler"),
        (lambda hook: smd.Hook(hook.out_dir, save_config=5), "Type", "must be a SaveConfig"),
        (lambda hook: smd.Hook(hook.out_dir, include_regex=["("]), "Value", "bad regex"),
        (lambda hook: hook.get_collection("default").include("*"), "Value", "'default': bad regex"),
        (lambda hook: hook.set_mode("train"), "Value", "is no mode"),
        (lambda hook: hook.register_module(len), "Type", "torch.nn.Module"),
        (lambda hook: hook.save_scalar("x", [1, 2]), "Type", "one element"),
        (lambda hook: hook.save_tensor("x", {1: 2}), "Type", "is no tensor"),
        (lambda hook: hook.record_tensor_value("x", 1.0), "Type", "torch.Tensor"),
        (lambda hook: hook.add_collection("weights"), "Type", "must be a Collection"),
        (lambda hook: hook.get_collection("x", create=False), "Value", "no collection 'x'"),
        (lambda hook: smd.set_hook(None), "Type", "must be a Hook"),
        (lambda hook: smd.SaveConfig(save_interval=0), "Value", "1 or more"),
        (lambda hook: smd.SaveConfig(save_steps=3), "Value", "list of steps"),
        (lambda hook: smd.SaveConfig({"TRAIN": None}), "Value", "is no mode"),
        (lambda hook: smd.ReductionConfig(["l1"]), "Value", "reductions cannot hold 'l1'"),
        (lambda hook: smd.ReductionConfig(save_shape="yes"), "Value", "True or False"),
    ],
)
def test_a_mistake_is_explained_and_costs_nothing(make_hook, run, action, error, message):
    model = mlp()
    hook = make_hook(model, include_collections=["weights"])
    with pytest.raises(getattr(exceptions, f"SMDebug{error}Error"), match=message):
        action(hook)
    train(model, 2)
    assert smd.create_trial(run).steps() == [0]


def test_what_is_left_out_or_selects_nothing_is_named(make_hook):
    with pytest.raises(ImportError, match=r"torch\.profiler"):
        importlib.import_module("tensortap.smdebug.profiler.analysis")
    model = mlp()
    hook = make_hook(model, include_collections=["weight"])
    with pytest.warns(tt.TensortapWarning, match="nothing is sent to SageMaker"):
        hook.save_scalar("x", 1, sm_metric=True)
    hook.get_collection("empty")
    with pytest.raises(exceptions.InvalidCollectionConfiguration, match="'empty'"):
        train(model, 1)
    with pytest.warns(tt.TensortapWarning, match="Did you mean 'weights'"):
        hook.close()
