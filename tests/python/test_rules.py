"""Each rule finds its fault, planted in a model that really trains."""

import math
import subprocess
import sys

import pytest
import torch
from support import EVERY_STEP, RAW, TRAIN
from torch import nn
from training import Gpt, counting, cross_entropy, dense, digits, fit

import tensortap as tt
from tensortap.rules._check import group

OFTEN = tt.SaveConfig(save_interval=10)


def found(trial, rule):
    """With the default rules and thresholds, by tensor."""
    findings = [finding for finding in trial.check() if finding.rule == rule]
    by_tensor = {finding.tensor: finding for finding in findings}
    assert len(by_tensor) == len(findings)
    return by_tensor


def causes(trial):
    return [(members[0].rule, members[0].tensor) for members in group(trial.check())]


def sgd(model, rate):
    return torch.optim.SGD(model.parameters(), rate)


def at_step(wanted, action):
    return lambda step: action() if step == wanted else None


def test_nonfinite_gives_the_finding_of_the_watch(run):
    model = dense()
    spoil = at_step(17, lambda: model.fc2.weight[0].fill_(math.nan))
    trial = fit(model, run, steps=25, before_step=spoil, on_nonfinite=lambda finding: None)
    (finding,) = trial.check()
    assert (finding.rule, finding.step, finding.layer) == ("nonfinite", 17, "fc2")


def test_nonfinite_without_the_watch_names_the_first_saved_nan(run):
    model = dense()
    spoil = at_step(20, lambda: model.fc2.weight[0].fill_(math.nan))
    trial = fit(model, run, steps=35, before_step=spoil, watch=False, save_config=OFTEN)
    (finding,) = trial.check()
    assert (finding.rule, finding.step, finding.tensor) == ("nonfinite", 20, "fc2.weight")
    assert "32 NaN" in finding.message


@pytest.mark.parametrize("steps", [1, 3])
def test_nonfinite_without_the_watch_passes_over_masks(run, steps):
    model = Gpt()
    spoil = at_step(steps - 1, lambda: model.blocks[0].out.weight[0].fill_(math.nan))
    options = {"watch": False, "save_all": True, "save_config": EVERY_STEP}
    trial = fit(model, run, data=counting(), steps=steps, before_step=spoil, **options)
    assert list(found(trial, "nonfinite")) == ["blocks.0.out.weight"]


def test_nonfinite_without_the_watch_names_a_parameter_that_overflows(run):
    model = dense()
    spoil = at_step(20, lambda: model.fc2.weight[0, 0].fill_(math.inf))
    trial = fit(model, run, steps=21, before_step=spoil, watch=False, save_config=OFTEN)
    assert found(trial, "nonfinite")["fc2.weight"].step == 20


def test_vanishing_gradient_names_the_early_layers_of_a_deep_sigmoid_net(run):
    model = dense(nn.Sigmoid, depth=10)
    trial = fit(model, run, sgd(model, 0.1), steps=101)
    small = {
        f"gradient/{name}"
        for name, parameter in model.named_parameters()
        if "weight" in name and parameter.grad.abs().mean() < 5e-8
    }
    findings = found(trial, "vanishing_gradient")
    assert "gradient/fc1.weight" in small
    assert small <= set(findings) <= {f"gradient/fc{i}.weight" for i in range(1, 7)}
    assert [rule for rule, _ in causes(trial)] == ["vanishing_gradient"]


def test_exploding_tensor_finds_the_growth_before_a_nan(run):
    model = dense(nn.Identity)

    def squared_error(output, labels):
        return (output - nn.functional.one_hot(labels, 10)).square().sum()

    trial = fit(
        model, run, sgd(model, 0.05), steps=25, loss_of=squared_error, on_nonfinite=lambda _: None
    )
    losses = trial.tensor("loss").values()
    first = min(step for step, loss in losses.items() if loss > max(1e4, 1e3 * losses[0]))
    findings = found(trial, "exploding_tensor")
    assert findings["loss"].step == first < trial.first_nonfinite().step
    assert "gradient/fc1.weight" in findings
    assert [rule for rule, _ in causes(trial)] == ["nonfinite"]


@pytest.mark.parametrize("reductions", [None, RAW], ids=["default", "raw"])
def test_dead_relu_names_the_activation_and_explains_its_effects(run, reductions):
    model = dense()
    kill = at_step(50, lambda: model.fc2.bias.fill_(-100))
    trial = fit(model, run, steps=301, before_step=kill, reduction_config=reductions)
    finding = found(trial, "dead_relu")["act2_0/output_0"]
    first_saved = 64 if reductions is None else 100
    assert (finding.step, finding.layer, finding.call, finding.mode) == (
        first_saved,
        "act2",
        0,
        TRAIN,
    )
    assert "32 of its 32 units" in finding.message
    assert "gradient/fc1.weight" in found(trial, "all_zero")
    assert causes(trial) == [("dead_relu", "act2_0/output_0")]


def test_dead_relu_needs_only_two_saved_steps_to_see_a_learning_rate_kill_a_layer(run):
    model = dense()
    trial = fit(
        model,
        run,
        torch.optim.Adam(model.parameters(), 1.0),
        steps=101,
        save_config=tt.SaveConfig(save_interval=100),
    )
    assert (model[:2](digits()[0]) == 0).all(0).float().mean() > 0.9
    assert found(trial, "dead_relu")["act1_0/output_0"].step == 100


def test_a_threshold_is_an_argument(run):
    model = dense(depth=1)
    with torch.no_grad():
        model.fc1.bias[:20], model.fc1.bias[20:] = -100, 5
    trial = fit(model, run, steps=1)
    assert trial.check("dead_relu") == []
    (finding,) = trial.check([tt.rules.DeadRelu(threshold=0.6)])
    assert "20 of its 32 units" in finding.message


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Sigmoid])
def test_saturated_activation_finds_unscaled_inputs(run, activation):
    x, y = digits()
    trial = fit(dense(activation), run, data=(x * 255, y), steps=101)
    assert list(found(trial, "saturated_activation")) == ["act1_0/output_0"]


def test_all_zero_finds_a_layer_that_drops_everything(run):
    model = dense(lambda: nn.Dropout(1.0), depth=1)
    findings = found(fit(model, run, steps=101), "all_zero")
    assert set(findings) == {"act1_0/output_0", "gradient/fc1.weight", "gradient/head.weight"}


def test_unchanged_tensor_finds_a_layer_that_the_optimizer_lacks(run):
    model = dense()
    optimizer = torch.optim.Adam([*model.fc1.parameters(), *model.head.parameters()], 3e-3)
    findings = fit(model, run, optimizer).check()
    assert [(f.rule, f.tensor, f.step) for f in findings] == [
        ("no_gradient", "fc2.weight", 0),
        ("unchanged_tensor", "fc2.weight", 0),
        ("unchanged_tensor", "fc2.bias", 0),
    ]


def test_unchanged_tensor_names_frozen_parameters_only_if_asked(run):
    model = dense()
    model.fc1.weight.requires_grad_(False)
    trial = fit(model, run)
    assert trial.check() == []
    (finding,) = trial.check(tt.rules.UnchangedTensor(include_frozen=True))
    assert finding.tensor == "fc1.weight"


@pytest.mark.parametrize(("scale", "verdict"), [(1e5, "too wide"), (1e-7, "nearly constant")])
def test_tensor_variance_finds_inputs_in_the_wrong_units(run, scale, verdict):
    x, y = digits()
    model = nn.Sequential(nn.Linear(64, 32, bias=False), nn.LayerNorm(32), nn.Linear(32, 10))
    findings = found(fit(model, run, data=(x * scale, y), steps=101), "tensor_variance")
    assert list(findings) == ["0_0/output_0"]
    assert verdict in findings["0_0/output_0"].message


@pytest.mark.parametrize(
    ("initialise", "tensor", "evidence"),
    [
        (lambda weight: nn.init.constant_(weight, 0.01), "fc1.weight", "equal to 0.01"),
        (nn.init.zeros_, "fc1.weight", "equal to 0,"),
        (nn.init.normal_, "fc1.weight", "too large"),
        (lambda weight: nn.init.normal_(weight, std=1e-4), "fc1.weight", "too small"),
        (lambda weight: nn.init.normal_(weight, std=0.7), "act7_0/output_0", "grows with depth"),
    ],
)
def test_poor_weight_initialization(run, initialise, tensor, evidence):
    model = dense(depth=8)
    for layer in model[::2]:
        initialise(layer.weight)
    if "depth" in evidence:
        model.fc1.reset_parameters()
    findings = found(fit(model, run, steps=2), "poor_weight_initialization")
    assert evidence in findings[tensor].message


@pytest.mark.parametrize(("rate", "evidence"), [(1.0, "times as large"), (1e-12, "too small")])
def test_weight_update_ratio_finds_a_wrong_learning_rate(run, rate, evidence):
    model = dense()
    optimizer = torch.optim.Adam(model.parameters(), rate)
    trial = fit(model, run, optimizer, steps=11, save_all=True, save_config=OFTEN)
    assert evidence in found(trial, "weight_update_ratio")["update/fc1.weight"].message


def test_loss_not_decreasing_finds_labels_that_do_not_belong_to_their_inputs(run):
    def shuffled(logits, labels):
        return cross_entropy(logits, labels[torch.randperm(len(labels))])

    assert causes(fit(dense(), run, loss_of=shuffled)) == [("loss_not_decreasing", "loss")]


def test_coming_back_from_a_spike_is_no_decrease(run):
    model = dense()
    trial = fit(model, run, torch.optim.Adam(model.parameters(), 1.0))
    losses = list(trial.tensor("loss").values().values())
    assert max(losses) > 10 * losses[0]
    assert sum(losses[-50:]) / 50 > math.log(10)
    assert f"rose to {max(losses):.4g}" in found(trial, "loss_not_decreasing")["loss"].message


def test_overfit_finds_a_model_that_memorises_twenty_examples(run):
    finding = found(fit(dense(), run, examples=20), "overfit")["loss"]
    validation = tt.create_trial(run).tensor("loss").values("eval")[6]
    assert f"{validation:.3g} in validation" in finding.message


def test_overtraining_names_the_step_of_the_best_validation_loss(run):
    x, y = digits()
    noisy = y.clone()
    noisy[:100:3] = torch.randint(10, (34,))
    trial = fit(dense(width=64), run, data=(x, noisy), examples=100, steps=360)
    validation = trial.tensor("loss").values("eval")
    best = min(validation, key=validation.get)
    assert found(trial, "overtraining")["loss"].step == 30 * best + 29


def test_a_validation_loss_may_be_a_scalar_of_the_train_step(run):
    model, (x, y) = dense(), digits()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with tt.Hook(run) as hook:
        for _ in range(60):
            optimizer.zero_grad()
            loss = cross_entropy(model(x[:20]), y[:20])
            loss.backward()
            optimizer.step()
            hook.save_scalar("train/loss", loss)
            hook.save_scalar("val_loss", cross_entropy(model(x[1500:]), y[1500:]))
            hook.step()
    assert causes(tt.create_trial(run)) == [("overfit", "val_loss")]


def test_stalled_training_finds_a_job_that_hangs_and_then_one_that_is_killed(run):
    code = """if True:
        import sys, torch, tensortap as tt
        model = torch.nn.Linear(2, 1)
        hook = tt.attach(model, sys.argv[1])
        for _ in range(7):
            model.zero_grad()
            model(torch.ones(2)).backward()
            torch.optim.SGD(model.parameters(), 0.01).step()
            hook.step()
        print(hook.flush(), flush=True)
        input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, run], **pipes) as job:
        assert job.stdout.readline() == b"True\n"
        trial = tt.create_trial(run)
        assert trial.check() == []
        (hung,) = trial.check(tt.rules.StalledTraining(threshold=0))
        job.kill()
    (killed,) = trial.check()
    assert (hung.step, killed.step, killed.rule) == (6, 6, "stalled_training")
    assert "is alive" in hung.message
    assert "without closing" in killed.message


def test_similar_across_runs_finds_a_seed_that_had_no_effect(tmp_path):
    trials = []
    for name, seed in (("a", 1), ("same", 1), ("other", 2)):
        torch.manual_seed(seed)
        model = dense(depth=1)
        nn.init.zeros_(model.fc1.bias).requires_grad_(False)
        trials.append(fit(model, tmp_path / name, steps=3, save_config=EVERY_STEP))
    a, same, other = trials
    findings = a.check(tt.rules.SimilarAcrossRuns(same))
    assert {f.tensor for f in findings} == {"fc1.weight", "head.weight", "head.bias", "loss"}
    assert a.check(tt.rules.SimilarAcrossRuns(other.path)) == []


def test_unrelated_faults_stay_in_groups_of_their_own(run):
    model = dense()
    optimizer = torch.optim.Adam([*model.fc1.parameters(), *model.head.parameters()], 1e-2)
    trial = fit(model, run, optimizer, examples=20)
    assert causes(trial) == [("no_gradient", "fc2.weight"), ("overfit", "loss")]


def test_exploding_tensor_quotes_the_magnitude_of_a_negative_value(run):
    model = nn.Identity()
    with tt.attach(model, run, save_config=tt.SaveConfig(save_interval=1)):
        for size in (1.0, 1e5):
            model(torch.tensor([size, -3 * size]))
    (finding,) = tt.create_trial(run).check(tt.rules.ExplodingTensor())
    assert "magnitude was 3e+05, up from 3 at step 0" in finding.message
