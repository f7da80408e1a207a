"""The gradient norm and the learning rates of every step, short runs, and the option `log`."""

import math

import numpy as np
import pytest
import torch
from incident_jobs import batch, fit, gradient_norm, huge_inputs, nan_input, record, regressor
from support import EVAL, EVERY_STEP, RAW, assert_statistics
from torch import nn
from torch.nn import functional as F

import tensortap as tt

WATCHES = pytest.mark.parametrize("watch", ["full", "light"])


def values_of(run, name):
    return {step: float(one) for step, one in tt.create_trial(run).tensor(name).values().items()}


@WATCHES
@pytest.mark.parametrize("scale", [None, 2.0**126])
def test_the_norm_is_accumulated_unscaled_and_unclipped(run, watch, scale):
    model = regressor()
    groups = [{"params": model.a.parameters(), "lr": 0.3}, {"params": model[1:].parameters()}]
    optimizer = torch.optim.SGD(groups, 0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cpu", scale or 1, backoff_factor=2**-60, enabled=bool(scale))
    norms, rates = {}, {}
    with tt.attach(model, run, optimizer=optimizer, scaler=scaler, watch=watch):
        for step in range(12):
            optimizer.zero_grad()
            for micro_batch in range(3):
                x, y = batch()
                # With the scaler, the first micro-batch of the first step overflows.
                scaler.scale(F.mse_loss(model(x), y) * (1e-3 if micro_batch else 100)).backward()
            scaler.unscale_(optimizer)
            norms[step], rates[step] = gradient_norm(model), scheduler.get_last_lr()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            if math.isfinite(norms[step]):
                scheduler.step()
    saved = values_of(run, "vitals/grad_norm")
    if scale:
        assert not math.isfinite(norms.pop(0))
        assert not math.isfinite(saved.pop(0))
    assert saved == pytest.approx(norms, rel=1e-5)
    assert values_of(run, "vitals/lr") == {step: both[0] for step, both in rates.items()}
    assert values_of(run, "vitals/lr/group_1") == {step: both[1] for step, both in rates.items()}


@WATCHES
def test_the_norm_counts_a_tied_weight_once_and_sums_a_sparse_gradient(run, watch):
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[1].weight
    optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.5))
    with tt.attach(model, run, optimizer=optimizer, watch=watch):
        for _step in range(4):
            optimizer.zero_grad()
            for _ in range(2):
                model(torch.randint(9, (5,))).square().mean().backward()
            norm = sum(p.grad.to_dense().double().square().sum() for p in model.parameters()) ** 0.5
            optimizer.step()
    assert values_of(run, "vitals/grad_norm")[3] == pytest.approx(float(norm), rel=1e-5)
    assert values_of(run, "vitals/lr")[3] == 0.5


@WATCHES
def test_a_gans_norm_has_the_gradients_that_each_optimizer_used(run, watch):
    generator, critic = nn.Linear(3, 6), regressor()
    first, second = (
        torch.optim.SGD(m.parameters(), r) for m, r in ((generator, 0.1), (critic, 0.2))
    )
    with tt.attach(generator, run, optimizer=first, watch=watch) as hook:
        hook.register_module(critic, "critic")
        hook.register_optimizer(second)
        for _ in range(4):
            fake = generator(torch.randn(8, 3))
            second.zero_grad()
            critic(fake.detach()).mean().backward()
            of_critic = gradient_norm(critic)
            second.step()
            first.zero_grad()
            (-5 * critic(fake)).mean().backward()
            first.step()
    expected = math.hypot(of_critic, gradient_norm(generator))
    assert values_of(run, "vitals/grad_norm")[3] == pytest.approx(expected, rel=1e-5)
    assert values_of(run, "vitals/lr/optimizer_1")[3] == 0.2


@pytest.mark.parametrize(
    ("options", "steps", "has_vitals"),
    [
        ({}, [0, 1, 2, 4, 8, 16, 32, 64, 100, 129], True),
        ({"watch": False}, [0, 1, 2, 4, 8, 16, 32, 64, 100], True),
        ({"save_config": tt.SaveConfig(save_interval=60)}, [0, 60, 120], False),
        ({"reduction_config": RAW, "save_all": True}, [0, 100], False),
        ({"include_collections": ["gradients"]}, [0, 100], False),
        ({"include_collections": ["gradients", "vitals"]}, [0, 100], True),
    ],
)
def test_only_the_defaults_save_more_than_they_did(run, options, steps, has_vitals):
    record(run, 130, **options)
    trial = tt.create_trial(run)
    assert trial.tensor("gradient/a.weight").steps() == steps
    assert trial.has_tensor("vitals/lr") == has_vitals
    assert not has_vitals or trial.tensor("vitals/lr").steps() == list(range(130))
    assert trial.tensor_names(collection="scalars") == ["loss"]


def test_vitals_can_be_added_and_scheduled_like_any_collection(run):
    model = regressor()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tt.attach(model, run, optimizer=optimizer, save_config=EVERY_STEP) as hook:
        hook.add_collection(tt.Collection("vitals", save_config=tt.SaveConfig(save_interval=3)))
        fit(model, optimizer, hook, 8)
    assert (
        list(values_of(run, "vitals/grad_norm")) == list(values_of(run, "vitals/lr")) == [0, 3, 6]
    )


def test_a_program_keeps_its_own_collection_named_vitals(run):
    with tt.attach(model := regressor(), run, include_collections=[]) as hook:
        hook.get_collection("vitals").include_regex = r"^head\.bias"
        model(batch()[0]).sum().backward()
    assert tt.create_trial(run).tensor_names() == ["head.bias"]


def test_the_last_step_of_training_is_saved_even_after_a_long_evaluation(run):
    model, outputs = regressor(), []
    model.b.register_forward_hook(lambda _m, _i, output: outputs.append(output.detach().clone()))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tt.attach(model, run, optimizer=optimizer) as hook:
        fit(model, optimizer, hook, 30)
        with torch.no_grad():
            for _ in range(20):
                model.eval()(batch()[0])
    trial = tt.create_trial(run)
    assert_statistics(trial.tensor("b_0/output_0").reduction_values(29), outputs[29])
    assert_statistics(trial.tensor("b_0/output_0").reduction_values(19, EVAL), outputs[49])
    assert trial.tensor_names(collection="inputs") == ["Sequential_0/input_0"]


@WATCHES
def test_log_is_called_once_in_each_step_before_the_user_logs(run, watch):
    model, calls, expected = regressor(), [], []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def log(metrics, *, step):
        calls.append((step, metrics))

    with tt.attach(model, run, optimizer=optimizer, watch=watch, log=log) as hook:
        for step in range(6):
            (loss,) = fit(model.train(), optimizer, hook, 1, micro_batches=2)
            assert calls[-1][0] == step
            metrics = {
                "vitals/loss": loss,
                "vitals/grad_norm": gradient_norm(model),
                "vitals/lr": 0.01,
            }
            expected.append((step, pytest.approx(metrics, rel=1e-5)))
            model.eval()(batch()[0])
    assert calls == expected


def test_log_gets_each_incident_with_its_step(run):
    calls = {}
    faults = {30: huge_inputs, 50: nan_input}
    record(run, 55, faults, log=lambda metrics, step: calls.setdefault(step, metrics))
    assert list(calls) == list(range(55))
    incidents = {(s, k, v) for s, one in calls.items() for k, v in one.items() if "incidents/" in k}
    assert incidents == {(30, "incidents/spike", 30), (50, "incidents/nonfinite", 50)}
    assert all(type(value) is float for one in calls.values() for value in one.values())


def test_an_incident_after_the_steps_log_goes_with_the_next_call(run):
    calls = []
    with tt.Hook(run, log=lambda metrics, step: calls.append((step, metrics))) as hook:
        for loss in (3.0, 2.0):
            hook.save_scalar("loss", loss)
            hook.step()
            hook.report_incident("look")
    assert calls == [
        (0, {"vitals/loss": 3}),
        (1, {"vitals/loss": 2, "incidents/manual": 0}),
        (2, {"incidents/manual": 1}),
    ]


def test_a_failing_logger_gives_one_warning_and_harms_nothing(run):
    def log(metrics, step):
        raise ConnectionError("down")

    _, (warning,) = record(run, 5, log=log)
    assert "ConnectionError('down')" in warning
    assert np.isfinite(list(values_of(run, "vitals/grad_norm").values())).sum() == 5
