"""What is selected, and with which settings."""

import re

import pytest
import torch
from support import EVERY_STEP, RAW, TEN, assert_equal, mlp, train
from torch import nn

import tensortap as tt


def test_the_defaults(run):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU())
    with tt.attach(model, run):
        train(model, 1)
    trial = tt.create_trial(run)
    kinds = {trial.tensor(name).kind for name in trial.tensor_names()}
    assert kinds == {"parameter", "input", "output", "gradient", "activation_gradient", "scalar"}
    assert trial.tensor_names(collection="inputs") == ["Sequential_0/input_0"]
    assert trial.tensor_names(collection="vitals") == ["vitals/grad_norm"]
    assert trial.tensor_names(collection="weights") == ["0.weight", "1.weight"]
    assert trial.collections()["biases"].tensor_names == ["0.bias", "1.bias"]
    assert trial.tensor_names(collection="buffers") == []
    outliers = ["kurtosis", "abs_argmax"]
    assert list(trial.tensor("0_0/output_0").reduction_values(0)) == [*TEN, *outliers]
    assert list(trial.tensor("2_0/output_0").reduction_values(0)) == [*TEN, "dead_units", *outliers]
    assert trial.tensor("0.weight").histogram(0)[1].sum() == 32
    assert trial.tensor("0.weight").exponents(0).sum() == 32


def test_a_program_that_names_its_schedule_gets_only_the_first_releases_defaults(run):
    model = nn.TransformerEncoderLayer(4, 2, 8)
    with tt.attach(model, run, save_config=tt.SaveConfig(save_interval=1), save_all=True):
        model(torch.randn(3, 2, 4)).sum().backward()
    trial = tt.create_trial(run)
    assert not {"vitals", "attention", "activations", "model_inputs"} & set(trial.collections())
    assert list(trial.tensor("linear1_0/output_0").reduction_values(0)) == TEN


@pytest.mark.parametrize("regex", [r"^0_0/input", re.compile("^0_0/INPUT", re.I), [r"\A0_0/in"]])
def test_include_regex_adds_tensors_to_default(run, regex):
    model = mlp()
    with tt.attach(model, run, include_collections=[], include_regex=regex):
        train(model, 1)
    trial = tt.create_trial(run)
    assert trial.tensor_names() == trial.tensor_names(collection="default") == ["0_0/input_0"]


def test_a_tensor_gets_what_all_its_due_collections_ask_for(run):
    model = mlp()
    options = {
        "save_config": tt.SaveConfig(save_interval=2),
        "include_collections": ["weights", "first"],
    }
    with tt.attach(model, run, reduction_config=tt.ReductionConfig("max"), **options) as hook:
        medians = tt.ReductionConfig(["median"])
        hook.add_collection(
            tt.Collection("first", r"^0\.w", medians, tt.SaveConfig(save_interval=3))
        )
        train(model, 4)
    trial = tt.create_trial(run)
    first = trial.tensor("0.weight")
    saved = {step: list(first.reduction_values(step)) for step in first.steps()}
    assert saved == {0: ["max", "median"], 2: ["max"], 3: ["median"]}
    assert trial.tensor("2.weight").steps() == [0, 2]


def test_settings_assigned_to_a_collection_apply_from_the_next_step(run):
    model = nn.Sequential(nn.ReLU(inplace=True))
    with tt.attach(model, run, save_config=EVERY_STEP) as hook:
        model(-torch.ones(2))
        hook.get_collection("outputs").reduction_config = RAW
        mine = hook.get_collection("mine")
        mine.include_regex, mine.reduction_config = "^0_0/input", RAW
        model(-torch.ones(2))
    trial = tt.create_trial(run)
    assert list(trial.tensor("0_0/output_0").values()) == [1]
    assert_equal(trial.tensor("0_0/input_0").value(1), -torch.ones(2))


def test_a_one_element_loss_is_raw_at_every_step(run):
    class WithLoss(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    model, criterion, each = WithLoss(4, 1), nn.MSELoss(), nn.L1Loss(reduction="none")
    expected = []
    with tt.attach(model, run) as hook:
        hook.register_loss(criterion)
        hook.register_loss(each)
        for _ in range(5):
            inner = model(torch.randn(4))["loss"]
            outer = criterion(inner, torch.tensor(1.0))
            (outer + each(inner.expand(2), torch.ones(2)).sum()).backward()
            expected.append((inner.item(), outer.item()))
    trial = tt.create_trial(run)
    names = ["WithLoss_0/output_loss", "MSELoss_0/output_0", "L1Loss_0/output_0"]
    assert trial.tensor_names(collection="losses") == names
    inner, outer = (trial.tensor(name).values().values() for name in names[:2])
    assert list(zip(inner, outer, strict=True)) == expected
    assert trial.tensor(names[2]).steps() == [0, 1, 2, 4]


def test_optimizer_state_is_recorded_after_the_update(run):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    options = {"reduction_config": RAW, "include_collections": "optimizer_state"}
    with tt.attach(model, run, optimizer=optimizer, **options):
        train(model, 1, optimizer)
    recorded = tt.create_trial(run).tensor("optimizer/0.weight/exp_avg")
    assert_equal(recorded.value(0), optimizer.state[model[0].weight]["exp_avg"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include_regex": "no such layer"}, "No tensor joined the collection 'default'"),
        ({"include_collections": "updates"}, "need an optimizer"),
    ],
)
def test_a_selection_that_stays_empty_is_named(run, options, message):
    model = mlp()
    with pytest.warns(tt.TensortapWarning, match=message), tt.attach(model, run, **options):
        train(model, 1)
