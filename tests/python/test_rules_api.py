"""Rules of the user's own, and what goes wrong in asking for a rule."""

import pytest
import torch
from support import EVERY_STEP
from training import dense, fit

import tensortap as tt


class LargeBias(tt.Rule):
    def __init__(self, limit=10):
        self.limit = limit

    def check(self, trial):
        for name in trial.tensor_names(collection="biases"):
            tensor = trial.tensor(name)
            for step in tensor.steps():
                if tensor.reduction_value(step, "abs_max") > self.limit:
                    yield self.finding(tensor, step, f"{name} is large")


@pytest.fixture
def trial(run):
    model = dense()

    def raise_bias(step):
        if step == 2:
            model.head.bias += 50

    return fit(model, run, steps=5, before_step=raise_bias, save_config=EVERY_STEP)


def test_a_rule_of_ones_own_reports_a_tensor_once(trial):
    (finding,) = trial.check([LargeBias(), "dead_relu", tt.rules.AllZero])
    assert finding == tt.Finding(
        rule="large_bias", step=2, tensor="head.bias", message="head.bias is large", layer="head"
    )
    assert trial.check(LargeBias(limit=100)) == []


def test_a_regex_replaces_a_rules_choice_of_tensors(trial):
    rule = tt.rules.ExplodingTensor(regex="bias", threshold=10, growth=10)
    assert [(f.tensor, f.step) for f in trial.check(rule)] == [("head.bias", 2)]
    with pytest.raises(tt.rules.MissingDataError, match="no tensor matches"):
        trial.check(tt.rules.ExplodingTensor(regex="absent"))


@pytest.mark.parametrize(
    ("rule", "remedy"),
    [
        ("weight_update_ratio", '"updates"'),
        ("dead_relu", "dead_units"),
        ("vanishing_gradient", '"gradients" to include_collections'),
        ("poor_weight_initialization", "mean and std"),
        ("loss_not_decreasing", "save_scalar"),
        ("overfit", "save_scalar"),
    ],
)
def test_a_rule_that_lacks_data_says_what_to_record(run, rule, remedy):
    model = dense()
    only_max = tt.ReductionConfig("max")
    with tt.attach(model, run, include_collections="outputs", reduction_config=only_max):
        model(torch.ones(2, 64))
    trial = tt.create_trial(run)
    assert trial.check() == []
    with pytest.raises(tt.TensortapError, match=f"{rule} needs.*{remedy}"):
        trial.check([rule])


def test_each_workers_curve_is_judged(run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, bias in enumerate([0.1, -100]):
        monkeypatch.setenv("RANK", str(rank))
        model = dense(depth=1)
        torch.nn.init.constant_(model.fc1.bias, bias)
        with tt.attach(model, run):
            model(torch.rand(16, 64)).sum().backward()
    assert [(f.rule, f.worker) for f in tt.create_trial(run).check()] == [("dead_relu", "worker_1")]


def test_a_damaged_record_costs_only_itself(run):
    model = dense(depth=1)
    torch.nn.init.constant_(model.fc1.bias, -100)
    torch.nn.init.constant_(model.head.weight[0], 0.123)
    raw = tt.ReductionConfig(save_raw_tensor=True)
    fit(model, run, steps=3, save_config=EVERY_STEP, reduction_config=raw)
    (segment,) = run.glob("*.tensortap-arrays")
    row = model.head.weight[0].detach().numpy().tobytes()
    segment.write_bytes(segment.read_bytes().replace(row, bytes(len(row)), 1))
    with pytest.warns(tt.TensortapWarning, match=r"'head.weight' at TRAIN step 0.*damaged"):
        assert tt.create_trial(run).check()[0].rule == "dead_relu"


class ReturnsText(tt.Rule):
    def check(self, trial):
        return ["bad"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda trial: trial.check(["dead_rleu"]), "Did you mean 'dead_relu'"),
        (lambda trial: trial.check([len]), "must be a tensortap.Rule"),
        (lambda trial: trial.check("similar_across_runs"), "needs the other run"),
        (lambda trial: trial.check(ReturnsText), r"self\.finding"),
        (lambda trial: tt.rules.DeadRelu(threshold=50), "share from 0 to 1"),
        (lambda trial: tt.rules.DeadRelu(patience=0), "at least 1"),
        (lambda trial: tt.rules.VanishingGradient(threshold="1e-7"), "must be a number"),
        (lambda trial: tt.rules.Overfit(min_gap=float("nan")), "0 or more"),
    ],
)
def test_mistakes_are_named(trial, mistake, message):
    with pytest.raises(tt.TensortapError, match=message):
        mistake(trial)
