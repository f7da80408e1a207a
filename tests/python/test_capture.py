"""Which tensors are recorded, under which names, and that they are the right ones."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from support import EVERY_STEP, RAW, PlainHooks, array, assert_equal, attach_raw, mlp, train
from torch import nn

import tensortap as tt


def assert_matches_plain_hooks(model, run, step):
    """`step(model)` runs a forward and a backward."""
    twin = copy.deepcopy(model)
    plain = PlainHooks(twin)
    step(twin)
    with attach_raw(model, run):
        step(model)
    trial = tt.create_trial(run)
    assert plain.seen
    for name, expected in plain.seen.items():
        assert_equal(trial.tensor(name).value(0), expected)
    for name, parameter in twin.named_parameters():
        assert_equal(trial.tensor(name).value(0), parameter)
        assert_equal(trial.tensor(f"gradient/{name}").value(0), parameter.grad)
    return trial


class Thrice(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 4)

    def forward(self, x):
        return self.dense(self.dense(self.dense(x)))


def test_each_call_of_a_reused_layer_has_its_own_input_output_and_gradient(run):
    x = torch.randn(2, 4)
    trial = assert_matches_plain_hooks(Thrice(), run, lambda model: model(x).sum().backward())
    assert trial.tensor_names(regex="^dense_") == [
        f"dense_{call}/{key}" for call in range(3) for key in ("input_0", "output_0")
    ]
    assert_equal(trial.tensor("dense_0/input_0").value(0), x)
    assert_equal(
        trial.tensor("dense_2/input_0").value(0), trial.tensor("dense_1/output_0").value(0)
    )
    gradient = trial.tensor("gradient/dense_2/output_0")
    assert (gradient.layer, gradient.call, gradient.kind) == ("dense", 2, "activation_gradient")
    assert gradient.layer_class == "Linear"


def test_call_indices_restart_at_each_step(run):
    model = Thrice()
    with attach_raw(model, run):
        train(model, 2)
    trial = tt.create_trial(run)
    assert trial.tensor_names(step=0) == trial.tensor_names(step=1)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(Thrice(), nn.Tanh()), Thrice()])
        self.heads = nn.ModuleDict({"left": nn.Linear(4, 1), "right": mlp()})

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.heads["left"](x) + self.heads["right"](x)


def test_modules_nested_in_any_container_are_recorded(run):
    x = torch.randn(2, 4)
    trial = assert_matches_plain_hooks(Nested(), run, lambda model: model(x).sum().backward())
    assert trial.has_tensor("blocks.0.0.dense_2/output_0")
    assert trial.has_tensor("heads.right.1_0/output_0")


def test_names_come_in_execution_order(run):
    model = nn.Sequential(nn.Linear(4, 2, bias=False), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with attach_raw(model, run, optimizer=optimizer):
        train(model, 1, optimizer)
    assert tt.create_trial(run).tensor_names(regex="^(?!.*input)") == [
        "0.weight",
        "0_0/output_0",
        "1_0/output_0",
        "Sequential_0/output_0",
        "gradient/1_0/output_0",
        "gradient/Sequential_0/output_0",
        "gradient/0_0/output_0",
        "gradient/0.weight",
        "optimizer/0.weight/momentum_buffer",
        "update/0.weight",
    ]


class Concat(nn.Module):
    def forward(self, parts):
        return torch.cat(parts, dim=1)


def test_a_list_of_two_tensors_is_two_inputs(run):
    model = nn.Sequential()
    model.add_module("concat", Concat())
    parts = [torch.randn(1000, 20), torch.randn(1000, 20)]
    with attach_raw(model, run):
        model(parts)
    trial = tt.create_trial(run)
    shapes = {name: trial.tensor(name).shape(0) for name in trial.tensor_names(regex="^concat")}
    assert shapes == {
        "concat_0/input_0.0": (1000, 20),
        "concat_0/input_0.1": (1000, 20),
        "concat_0/output_0": (1000, 40),
    }
    assert_equal(trial.tensor("concat_0/input_0.1").value(0), parts[1])


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    extra: dict
    note: str = "no tensor"


class Keyed(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, nothing, x, *, mask):
        self.logits, self.hidden = x * mask, x + 1
        return self.wrap(logits=self.logits, extra={"hidden": [None, self.hidden]})


@pytest.mark.parametrize("wrap", [dict, Result])
def test_keywords_and_fields_stand_for_positions(run, wrap):
    model = Keyed(wrap)
    x, mask = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    with attach_raw(model, run):
        model(None, x, mask=mask)
        (2 * model.logits + 5 * model.hidden).sum().backward()
    trial = tt.create_trial(run)
    expected = {
        "Keyed_0/input_1": x,
        "Keyed_0/input_mask": mask,
        "Keyed_0/output_logits": x * mask,
        "Keyed_0/output_extra.hidden.1": x + 1,
        "gradient/Keyed_0/input_1": x.grad,
        "gradient/Keyed_0/input_mask": 2 * x,
        "gradient/Keyed_0/output_logits": torch.full((3,), 2.0),
        "gradient/Keyed_0/output_extra.hidden.1": torch.full((3,), 5.0),
    }
    assert sorted(trial.tensor_names()) == sorted(expected)
    for name, value in expected.items():
        assert_equal(trial.tensor(name).value(0), value)


def test_an_lstm_gives_nested_outputs(run):
    model = nn.LSTM(3, 5)
    with attach_raw(model, run):
        output, (_, cell) = model(torch.randn(4, 2, 3))
        output.sum().backward()
    trial = tt.create_trial(run)
    assert trial.tensor_names(collection="outputs") == [
        f"LSTM_0/output_{key}" for key in ("0", "1.0", "1.1")
    ]
    assert_equal(trial.tensor("LSTM_0/output_1.1").value(0), cell)


def test_a_list_that_holds_itself_is_searched_once(run):
    class Loop(nn.Module):
        def forward(self, x):
            result = [x + 1]
            result.append(result)
            return result

    model = Loop()
    with attach_raw(model, run):
        model(torch.ones(1))
    assert tt.create_trial(run).tensor_names(collection="outputs") == ["Loop_0/output_0"]


def test_an_in_place_relu_keeps_its_input(run):
    model = nn.Sequential(nn.ReLU(inplace=True))
    leaf = torch.tensor([1.23, -4.56], requires_grad=True)
    with attach_raw(model, run):
        (3 * model(leaf.clone())).sum().backward()
    trial = tt.create_trial(run)
    assert_equal(trial.tensor("0_0/input_0").value(0), torch.tensor([1.23, -4.56]))
    assert_equal(trial.tensor("0_0/output_0").value(0), torch.tensor([1.23, 0]))
    assert_equal(trial.tensor("gradient/0_0/input_0").value(0), torch.tensor([3.0, 0]))
    assert_equal(trial.tensor("gradient/0_0/output_0").value(0), torch.tensor([3.0, 3]))


class Half(nn.Module):
    def forward(self, x):
        return (x * 2).transpose(0, -1)[1::2]


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4)], ids=["matrix", "view"])
@pytest.mark.parametrize("first", [lambda: nn.Linear(4, 4), Half])
def test_gradients_before_an_in_place_op_equal_those_before_a_plain_one(run, shape, first):
    model = nn.Sequential(nn.Linear(4, 4), first(), nn.ReLU(inplace=True), nn.Tanh())
    twin = copy.deepcopy(model)
    twin[2].inplace = False
    plain = PlainHooks(twin)
    x = torch.randn(shape)
    twin(x).sum().backward()
    with tt.attach(model, run, reduction_config=RAW):
        model(x).sum().backward()
    trial = tt.create_trial(run)
    assert "gradient/1_0/output_0" in plain.seen
    for name, expected in plain.seen.items():
        assert_equal(trial.tensor(name).value(0), expected)


def test_frozen_parameters_have_no_gradient_and_tied_ones_come_once(run):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].requires_grad_(False)
    model[2].weight = model[1].weight
    with attach_raw(model, run):
        train(model, 1)
    trial = tt.create_trial(run)
    assert trial.tensor_names(collection="weights") == ["0.weight", "1.weight"]
    assert sorted(trial.tensor_names(collection="gradients")) == [
        "gradient/1.bias",
        "gradient/1.weight",
        "gradient/2.bias",
    ]
    assert trial.tensor("2.weight").name == "1.weight"
    assert_equal(trial.tensor("gradient/2.weight").value(0), model[1].weight.grad)


def test_a_module_at_two_paths_is_recorded_under_the_first(run):
    shared = nn.Linear(4, 4)
    model = nn.Sequential(shared, shared)
    with attach_raw(model, run):
        output = model(torch.randn(2, 4))
        output.sum().backward()
    trial = tt.create_trial(run)
    assert trial.tensor_names(regex=r"^\d_\d/output") == ["0_0/output_0", "0_1/output_0"]
    assert_equal(trial.tensor("1_1/output_0").value(0), output)
    assert trial.tensor("1.bias").name == "0.bias"


def test_a_second_model_needs_a_name_if_its_paths_clash(run):
    first, second = mlp(), mlp()
    with attach_raw(first, run) as hook:
        with pytest.raises(ValueError, match=r"'Sequential' is taken.*name"):
            hook.register_module(second)
        hook.register_module(second, name="disc")
        x = torch.randn(2, 4)
        (first(x) + second(x)).sum().backward()
    trial = tt.create_trial(run)
    assert trial.steps() == [0]
    assert_equal(trial.tensor("disc_0/output_0").value(0), second(x))
    assert_equal(trial.tensor("gradient/disc.0.weight").value(0), second[0].weight.grad)


def test_registering_again_adds_only_the_new_modules(run):
    model = mlp()
    with attach_raw(model, run) as hook:
        model.append(nn.Tanh())
        hook.register_module(model)
        train(model, 1)
    assert tt.create_trial(run).tensor_names(collection="outputs") == [
        f"{layer}_0/output_0" for layer in (0, 1, 2, 3, "Sequential")
    ]


def test_state_is_recorded_as_the_first_call_saw_it(run):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    before = []
    with attach_raw(model, run, optimizer=optimizer):
        for _ in range(2):
            before.append({name: array(value) for name, value in model.state_dict().items()})
            train(model, 1, optimizer)
    trial = tt.create_trial(run)
    for step, state in enumerate(before):
        for name, expected in state.items():
            assert_equal(trial.tensor(name).value(step), expected)
    assert_equal(
        trial.tensor("update/0.weight").value(0), before[1]["0.weight"] - before[0]["0.weight"]
    )


def test_parameters_that_are_replaced_or_converted_are_followed(run):
    model = nn.Linear(4, 2)
    with attach_raw(model, run):
        train(model, 1)
        model.weight = nn.Parameter(torch.ones(2, 4))
        model.double()
        model(torch.ones(1, 4).double()).sum().backward()
    trial = tt.create_trial(run)
    assert_equal(trial.tensor("weight").value(1), np.ones((2, 4)))
    assert_equal(trial.tensor("gradient/weight").value(1), np.ones((2, 4)))


def test_a_parameter_may_change_its_shape_between_steps(run):
    model = nn.Linear(4, 2, bias=False)
    with attach_raw(model, run):
        for rows in (2, 2, 3, 3):
            model.weight.grad = None
            model.weight.data = torch.ones(rows, 4)
            model(torch.ones(4)).sum().backward()
    gradients = tt.create_trial(run).tensor("gradient/weight").values()
    assert [value.sum() for value in gradients.values()] == [8, 8, 12, 12]


def test_lazy_modules_are_recorded_once_they_have_a_shape(run):
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    with attach_raw(model, run):
        train(model, 1)
    trial = tt.create_trial(run)
    assert_equal(trial.tensor("0.weight").value(0), model[0].weight)
    assert_equal(trial.tensor("gradient/0.weight").value(0), model[0].weight.grad)


def test_a_gradient_is_taken_after_the_last_backward_and_before_clipping(run):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach_raw(model, run, optimizer=optimizer):
        for _ in range(3):
            model(torch.randn(3, 4)).sum().backward()
        accumulated = array(model[0].weight.grad)
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
    trial = tt.create_trial(run)
    assert trial.steps() == [0]
    assert trial.has_tensor("0_2/output_0")
    assert_equal(trial.tensor("gradient/0.weight").value(0), accumulated)


def test_a_gradient_that_comes_after_its_step_joins_that_step(run):
    model = nn.Linear(4, 2)
    with attach_raw(model, run, save_all=False, include_collections="activation_gradients"):
        first, second = model(torch.randn(1, 4)), model(torch.randn(1, 4))
        (2 * first + 3 * second).sum().backward()
    values = tt.create_trial(run).tensor("gradient/Linear_0/output_0").values()
    assert {step: value.tolist() for step, value in values.items()} == {0: [[2, 2]], 1: [[3, 3]]}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_shapes_alone_are_saved_of_any_tensor(run, device, dtype):
    model = nn.Linear(4, 2, device=device, dtype=dtype)
    with tt.attach(model, run, reduction_config=tt.ReductionConfig(save_shape=True)):
        model(torch.ones(5, 4, device=device, dtype=dtype)).sum().backward()
    output = tt.create_trial(run).tensor("Linear_0/output_0")
    assert output.shape(0) == (5, 2)
    assert f"torch.{output.dtype(0)}" == str(dtype)
    assert output.reduction_values(0) == {}
    with pytest.raises(tt.TensortapError, match="only its shape"):
        output.value(0)


def test_shapes_alone_read_no_element(run):
    # Reading these 2**50 elements would take days, and copying them would fail.
    huge = torch.zeros(1).expand(2**25, 2**25)
    model = nn.Identity()
    shapes = tt.ReductionConfig(save_shape=True)
    with tt.attach(model, run, reduction_config=shapes, save_config=EVERY_STEP, watch=False):
        model(huge)
    assert tt.create_trial(run).tensor("Identity_0/output_0").shape(0) == (2**25, 2**25)


def test_what_could_not_be_recorded_is_named_in_one_warning(run):
    class Sloppy(nn.Module):
        def __init__(self):
            super().__init__()
            self.direct, self.unused = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)

        def forward(self, x):
            return self.direct.forward(x)

    model = Sloppy()
    with pytest.warns(tt.TensortapWarning) as caught, attach_raw(model, run):
        train(model, 3)
    (message,) = [str(warning.message) for warning in caught]
    assert "'direct', 'unused'" in message
    assert "module(x)" in message
    assert "No gradient came for 'unused.weight'" in message
    assert caught[0].filename.endswith("support.py")


def test_a_jagged_tensor_is_recorded_as_its_elements(run):
    parts = [torch.randn(2, 4), torch.randn(3, 4)]
    model = nn.ReLU()
    with attach_raw(model, run):
        model(torch.nested.nested_tensor(parts, layout=torch.jagged))
    recorded = tt.create_trial(run).tensor("ReLU_0/output_0").value(0)
    assert_equal(recorded, torch.cat(parts).relu().flatten())
