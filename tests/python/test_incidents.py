"""Spikes, repeated incidents, and what is done about them."""

import copy
import itertools
import math
import random
import subprocess
import time
from functools import partial

import pytest
import torch
from command import COMMAND, strict_json, tensortap
from incident_jobs import batch, fit, huge_inputs, nan_input, record, regressor, wrong_targets
from support import EVAL, TRAIN, assert_statistics
from torch import nn
from torch.nn import functional as F

import tensortap as tt

WATCHES = pytest.mark.parametrize("watch", ["full", "light"])
QUIET = pytest.mark.filterwarnings("ignore::tensortap.TensortapWarning")


def incidents(run):
    return [(one.rule, one.step) for one in tt.create_trial(run).incidents()]


def spikes_of(run, losses, **options):
    with tt.Hook(run, on_spike=lambda _: None, overwrite=True, **options) as hook:
        for loss in losses:
            hook.save_scalar("loss", loss)
            hook.step()
    return [step for _, step in incidents(run)]


@WATCHES
def test_a_bad_batch_is_one_incident_with_the_steps_around_it(run, watch):
    model, gradients = regressor(), []
    model.b.weight.register_hook(lambda gradient: gradients.append(gradient.clone()))
    _, (warning,) = record(run, 60, {(45, 1): huge_inputs}, model, micro_batches=3, watch=watch)
    trial = tt.create_trial(run)
    (spike,) = trial.incidents()
    assert (spike.rule, spike.step, spike.mode, spike.worker) == ("spike", 45, TRAIN, "worker_0")
    assert (spike.phase, spike.layer, spike.call) == ("input", "Sequential", 1)
    assert "spike at train step 45, in micro-batch 1" in warning
    assert "It looks like one bad batch" in spike.message
    saved = trial.tensor("gradient/b.weight")
    assert saved.steps() == [0, 1, 2, 4, 8, 16, 32, *range(38, 50), 59]
    for step in range(38, 50):
        assert_statistics(saved.reduction_values(step), sum(gradients[3 * step : 3 * step + 3]))
    assert trial.check()[0] == spike
    assert trial.first_nonfinite() is None


@WATCHES
def test_wrong_targets_are_found_in_their_micro_batch(run, watch):
    record(run, 60, {(45, 2): wrong_targets}, micro_batches=4, watch=watch)
    (spike,) = tt.create_trial(run).incidents()
    assert (spike.step, spike.call, spike.phase) == (45, 2, "loss" if watch == "full" else None)


def test_one_bad_micro_batch_among_many_is_a_spike(run):
    model, criterion = nn.Linear(1, 1), nn.L1Loss()
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with tt.attach(model, run, optimizer=optimizer, on_spike=lambda _: None) as hook:
        hook.register_loss(criterion)
        for step in range(40):
            optimizer.zero_grad()
            for micro_batch in range(32):
                target = torch.randn(4, 1) + (150 if (step, micro_batch) == (30, 7) else 50)
                criterion(model(torch.randn(4, 1)), target).backward()
            optimizer.step()
    (spike,) = tt.create_trial(run).incidents()
    assert (spike.step, spike.call) == (30, 7)


@pytest.mark.parametrize(("factor", "steps"), [(30, [50]), (1.4, range(50, 70))])
def test_a_diverging_model_is_told_from_a_bad_batch(run, factor, steps):
    model = regressor()
    record(run, 70, dict.fromkeys(steps, lambda *_: model.b.weight.data.mul_(factor)), model)
    (spike,) = tt.create_trial(run).incidents()
    assert (spike.phase, spike.layer, spike.tensor) == ("forward", "b", "b_0/output_0")
    assert 50 <= spike.step < 50 + len(steps) / 4
    assert "looks like a diverging model" in spike.message


def test_a_spike_of_the_gradients_alone_names_the_backward_pass(run):
    model, factor = regressor(), [1]

    def amplify(_module, inputs):
        inputs[0].register_hook(lambda gradient: gradient * factor.pop() if factor else None)

    model.b.register_forward_pre_hook(amplify)
    record(run, 60, {45: lambda *_: factor.append(1000)}, model)
    (spike,) = tt.create_trial(run).incidents()
    assert (spike.step, spike.phase) == (45, "backward")
    assert spike.tensor in ("gradient/act_0/output_0", "gradient/a_0/output_0")


def test_the_watch_arms_again_and_a_lasting_fault_is_one_incident(run):
    faults = {30: huge_inputs, 45: nan_input, 60: wrong_targets, 75: nan_input, 77: nan_input}
    faults |= dict.fromkeys(range(100, 500), huge_inputs)
    _, told = record(run, 500, faults, on_nonfinite="skip")
    expected = [("spike", 30), ("nonfinite", 45), ("spike", 60), ("nonfinite", 75), ("spike", 100)]
    assert incidents(run) == expected
    assert len(told) == 5
    assert [
        (one.rule, one.step) for one in tt.create_trial(run).check(["spike", "nonfinite"])
    ] == sorted(expected)
    assert "lasting change of the data" in tt.create_trial(run).incidents()[-1].message


@QUIET
def test_spoiled_weights_and_a_spoiled_validation_are_one_incident_each(tmp_path):
    for name, spoiled in (("weights", TRAIN), ("validation", EVAL)):
        model = regressor()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with tt.attach(model, tmp_path / name, optimizer=optimizer) as hook:
            for _ in range(5):
                fit(model.train(), optimizer, hook, 10, {3: nan_input} if spoiled is TRAIN else {})
                with torch.no_grad():
                    model.eval()(batch()[0] * (torch.nan if spoiled is EVAL else 1))
        assert [one.mode for one in tt.create_trial(tmp_path / name).incidents()] == [spoiled]


def test_the_number_of_incidents_is_bounded_and_leaves_room_for_a_nan(run):
    planted = list(itertools.accumulate([39, *[9, 12] * 38]))
    losses = [50 if step in planted else 1 + random.random() / 10 for step in range(900)]
    with pytest.warns(tt.TensortapWarning) as caught:
        spikes_of(run, [*losses, *[1] * 9, math.nan])
    assert incidents(run) == [*(("spike", step) for step in planted[:32]), ("nonfinite", 909)]
    assert "32 incidents of the kind 'spike'" in str(caught[0].message)


def test_spikes_that_come_on_a_schedule_stop_being_incidents(run):
    losses = [
        5 if step % 10 == 9 and step > 30 else 1 + random.random() / 10 for step in range(400)
    ]
    losses[304] = 5
    assert spikes_of(run, losses[:305]) == [39, 49, 59, 69, 304]


def test_a_spike_among_the_first_steps_does_not_hide_the_next(run):
    losses = [30 if step in (5, 40) else 1 + random.random() / 10 for step in range(60)]
    assert spikes_of(run, losses) == [40]


@pytest.mark.parametrize(
    ("steps", "verdict"), [([45], "one bad batch"), (range(45, 60), "lasting change of the data")]
)
def test_wrong_targets_are_not_taken_for_a_diverging_model(run, steps, verdict):
    record(run, 60, dict.fromkeys(steps, wrong_targets), on_spike="skip")
    (spike,) = tt.create_trial(run).incidents()
    assert verdict in spike.message


def test_an_input_of_zeros_is_named(run):
    record(run, 90, {80: lambda x, y: (x.zero_(), y.mul_(8))})
    (spike,) = tt.create_trial(run).incidents()
    assert (spike.step, spike.phase) == (80, "input")
    assert "input_0 is all zeros" in spike.message


CURVES = {
    "falls fast": lambda step, noise: 10 * 0.9**step + 0.1 * math.exp(noise / 5),
    "grows slowly": lambda step, noise: 1.01**step * math.exp(noise / 5),
    "drops at each epoch": lambda step, noise: 3 * 0.7 ** (step // 100) * (1 + noise / 30),
    "changes its sign": lambda _, noise: noise,
    "is negative": lambda step, noise: -500 - step + noise,
    "has heavy tails": lambda _, noise: math.exp(noise),
    "is mostly zero": lambda step, noise: max(noise - min(step / 20, 2), 0),
    "is constant": lambda *_: 1.0,
}


@pytest.mark.parametrize("curve", CURVES)
def test_a_healthy_curve_has_no_spike_until_one_is_planted(run, curve):
    numbers = random.Random(0)
    losses = [CURVES[curve](step, numbers.gauss(0, 1)) for step in range(1000)]
    losses[900] += 30 * max(map(abs, losses[700:900]))
    assert spikes_of(run, losses) == [900]


def test_check_reports_a_spike(run):
    losses = [2.1 + random.Random(step).gauss(0, 0.1) for step in range(60)]
    losses[40] = 7.1
    assert spikes_of(run, losses) == [40]
    output = tensortap("check", run, status=1).stdout
    assert output.splitlines()[0] == "spike"
    assert "to 7.1" in output


def test_follow_runs_the_command_once_for_each_new_finding(run, tmp_path):
    told, text = tmp_path / "told", f"'; touch {tmp_path}/wrong #$(touch {tmp_path}/wrong)"
    command = f"cat >> {told}; echo done; exit 3"

    def wait_for(count):
        deadline = time.monotonic() + 60
        while not told.exists() or len(told.read_text().splitlines()) < count:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    with tt.Hook(run, on_spike=lambda _: None) as hook:
        arguments = ["check", run, "--follow", "--json", "--rule", "spike", "--rule", "manual"]
        follower = subprocess.Popen(
            [*COMMAND, *arguments, "--exec", command],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for step in range(60):
            hook.save_scalar("loss", 9 if step in (30, 50) else 1)
            hook.step()
            if step in (30, 50):  # The finding is revised after this, which is no new finding.
                wait_for(1 + (step == 50))
        hook.report_incident(text)
    output, errors = follower.communicate(timeout=60)
    assert (follower.returncode, output) == (1, told.read_text())
    findings = list(map(strict_json, output.splitlines()))
    assert [(one["rule"], one["step"]) for one in findings] == [
        ("spike", 30),
        ("spike", 50),
        ("manual", 59),
    ]
    assert findings[-1]["message"] == text
    assert not (tmp_path / "wrong").exists()
    assert (errors.count("done"), errors.count("exited with 3")) == (3, 3)


def test_spikes_can_be_turned_off(run):
    _, told = record(run, 50, {40: huge_inputs}, on_spike=None)
    assert (told, incidents(run)) == ([], [])


def test_a_small_last_batch_and_unfrozen_layers_are_no_spikes(run):
    model = regressor()
    model[:-1].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with tt.attach(model, run, optimizer=optimizer) as hook:
        for step in range(120):
            x, y = batch(1 if step == 50 else 256)
            if step == 90:
                model.requires_grad_(True)
                model.a.weight.register_hook(lambda gradient: 100 * gradient)
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y + 10 * (step == 50))
            loss.backward()
            optimizer.step()
            hook.save_scalar("loss", loss)
    assert incidents(run) == []


@pytest.mark.parametrize(("rate", "expected"), [(0.1, []), (20, [("spike", 301)])])
@QUIET
def test_a_warm_restart_is_no_spike_but_a_ruinous_learning_rate_is(run, rate, expected):
    model = nn.Sequential(nn.Linear(6, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tt.attach(model, run, optimizer=optimizer) as hook:
        for step in range(304):
            optimizer.param_groups[0]["lr"] = 0.1 * 0.97**step if step < 300 else rate * 4
            fit(model, optimizer, hook, 1)
    assert incidents(run) == expected
    assert all(
        "learning rate has just risen" in one.message for one in tt.create_trial(run).incidents()
    )


def state_of(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


@QUIET
@WATCHES
@pytest.mark.parametrize("fault", [nan_input, huge_inputs, partial(wrong_targets, rows=slice(8))])
@pytest.mark.parametrize(
    "kind",
    [
        partial(torch.optim.AdamW, fused=True),
        partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1),
    ],
)
def test_skip_leaves_the_weights_and_the_optimizer_as_they_were(run, watch, fault, kind):
    model = regressor()
    optimizer = kind(model.parameters(), 3e-3)
    options = {"on_nonfinite": "skip", "on_spike": "skip", "watch": watch}
    with tt.attach(model, run, optimizer=optimizer, **options) as hook:
        fit(model, optimizer, hook, 40, micro_batches=2)
        before = state_of(model, optimizer)
        fit(model, optimizer, hook, 2, {(0, 0): fault, (1, 1): fault}, micro_batches=2)
        torch.testing.assert_close(state_of(model, optimizer), before, rtol=0, atol=0)
        assert model.head.weight.grad is not None
        fit(model, optimizer, hook, 1, micro_batches=2)
        assert not torch.equal(model.head.weight, before[0]["head.weight"])
    assert [step for _, step in incidents(run)] == [40]


def test_skip_gives_up_on_a_spike_that_lasts(run):
    model, seen = regressor(), []

    def spoil(x, y):
        seen.append(model.head.bias.item())
        wrong_targets(x, y)

    _, told = record(run, 80, dict.fromkeys(range(40, 80), spoil), model, on_spike="skip")
    assert len(set(seen[:33])) == 1
    assert len(set(seen[32:])) == 8
    assert "Its update was skipped" in told[0]
    assert "no longer skipped" in told[1]


@QUIET
def test_skip_works_with_a_closure_and_with_an_optimizer_that_counts_in_its_groups(run):
    class Counting(torch.optim.SGD):
        def step(self, closure):
            loss = super().step(closure)
            self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1
            return loss

    def closure(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    model = regressor()
    optimizer = Counting(model.parameters(), 0.01)
    with tt.attach(model, run, optimizer=optimizer, on_nonfinite="skip"):
        for factor in (1, torch.nan, 1):
            loss = optimizer.step(partial(closure, batch()[0] * factor))
            assert loss.isnan() == math.isnan(factor)
    assert all(one.isfinite().all() for one in model.parameters())
    assert optimizer.param_groups[0]["count"] == 2


def test_what_cannot_be_skipped_is_refused(run):
    model = regressor()
    with pytest.raises(ValueError, match="LBFGS changes the weights"):
        tt.attach(model, run, optimizer=torch.optim.LBFGS(model.parameters()), on_spike="skip")
    with tt.Hook(run, on_nonfinite="skip") as hook:
        hook.register_module(model)
        model(batch()[0]).sum().backward()
        with pytest.warns(tt.TensortapWarning, match="can skip no update"):
            hook.step()


def test_raise_comes_before_the_update_although_the_loss_is_saved_after_it(run):
    model = regressor()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tt.attach(model, run, optimizer=optimizer, on_spike="raise") as hook:
        fit(model, optimizer, hook, 40)
        before = state_of(model, optimizer)
        with pytest.raises(tt.SpikeError, match="the loss rose") as raised:
            fit(model, optimizer, hook, 1, {0: wrong_targets})
        assert tt.create_trial(run).incidents() == [raised.value.finding]
    torch.testing.assert_close(state_of(model, optimizer), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fault", "error"), [(nan_input, tt.NonFiniteError), (wrong_targets, tt.SpikeError)]
)
def test_a_loop_that_catches_the_error_is_never_given_a_bad_update(run, fault, error):
    model = regressor()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tt.attach(model, run, optimizer=optimizer, on_spike="raise", on_nonfinite="raise") as hook:
        fit(model, optimizer, hook, 40)
        before = state_of(model, optimizer)
        for _ in range(3):
            with pytest.raises(error):
                fit(model, optimizer, hook, 1, {0: fault})
        torch.testing.assert_close(state_of(model, optimizer), before, rtol=0, atol=0)
        fit(model, optimizer, hook, 5)
    assert [step for _, step in incidents(run)] == [40]


@QUIET
@WATCHES
@pytest.mark.parametrize("fault", [nan_input, huge_inputs])
@pytest.mark.parametrize("between", ["an evaluation", "hook.step()"])
def test_skip_holds_if_the_step_ends_before_its_update(run, watch, fault, between):
    model = regressor()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    options = {"on_nonfinite": "skip", "on_spike": "skip", "watch": watch}
    moved = []
    with tt.attach(model, run, optimizer=optimizer, **options) as hook:
        for step in range(45):
            x, y = batch()
            if step == 40:
                fault(x, y)
            optimizer.zero_grad()
            F.mse_loss(model.train()(x), y).backward()
            if between == "hook.step()":
                hook.step()
            else:
                with torch.no_grad():
                    model.eval()(batch()[0])
            before = model.head.bias.item()
            optimizer.step()
            moved.append(model.head.bias.item() != before)
    assert moved == [step != 40 for step in range(45)]


@WATCHES
@pytest.mark.parametrize("spoiled", ["after the backward pass", "outside the model"])
def test_skip_covers_gradients_that_the_watch_has_not_read(run, watch, spoiled):
    model, temperature = regressor(), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.01)
    with tt.attach(model, run, optimizer=optimizer, on_nonfinite="skip", watch=watch):
        before = state_of(model, optimizer)
        (model(batch()[0]).mean() + temperature).backward()
        (temperature if spoiled == "outside the model" else model.b.bias).grad.fill_(torch.nan)
        with pytest.warns(tt.TensortapWarning, match="an update was skipped"):
            optimizer.step()
    torch.testing.assert_close(state_of(model, optimizer), before, rtol=0, atol=0)
    assert temperature == 1


@QUIET
def test_skip_stops_an_optimizer_that_decays_weights_without_gradients(run):
    class Decaying(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.mul_(0.9)

    model = regressor()
    optimizer = Decaying(model.parameters(), {"lr": 1})
    with tt.attach(model, run, optimizer=optimizer, on_nonfinite="skip") as hook:
        before = model.head.bias.item()
        fit(model, optimizer, hook, 2, {0: nan_input})
    assert model.head.bias.item() == pytest.approx(0.9 * before)


@pytest.mark.parametrize("watch", [True, False])
def test_a_reported_incident_is_stored_with_the_users_own_text(run, watch):
    model, text = regressor(), "reward <b>fell</b>\n$(true) \u00fc"
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tt.attach(model, run, optimizer=optimizer, watch=watch) as hook:
        fit(model, optimizer, hook, 22)
        hook.report_incident(text)
        assert [one.message for one in tt.create_trial(run).incidents()] == [text]
        fit(model, optimizer, hook, 9)
        with pytest.raises(ValueError, match="1 to 10000 bytes"):
            hook.report_incident("")
    assert incidents(run) == [("manual", 21)]
    kept = [*range(14, 26), 30] if watch else [16]
    assert tt.create_trial(run).tensor("b_0/output_0").steps() == [0, 1, 2, 4, 8, *kept]


def test_a_resumed_run_forgets_the_incidents_that_it_replaces(run):
    record(run, 30, {5: nan_input, 25: nan_input}, on_nonfinite="skip", snapshot=True)
    record(run, 10, {2: nan_input}, resume_from_step=20, on_nonfinite="skip", snapshot=True)
    assert incidents(run) == [("nonfinite", 5), ("nonfinite", 22)]
    assert tt.replay(regressor(), run, step=22).samples == [2]
