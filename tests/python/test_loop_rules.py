"""The rules for a faulty training loop, and the sound loops that look like one."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from command import tensortap
from incident_jobs import batch, regressor
from torch import nn
from torch.nn import functional as F

import tensortap as tt

WATCHES = pytest.mark.parametrize("watch", ["full", "light"])
REGISTERED = pytest.mark.parametrize("is_registered", [True, False])


def loss_of(model):
    x, y = batch()
    return F.mse_loss(model(x.to(next(model.parameters()).dtype)).float(), y)


def train(run, iterate, model=None, optimizer=None, is_registered=True, steps=40, **options):
    """Returns the findings. `iterate` is given the model and the optimizer."""
    model = model or regressor()
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 3e-3)
    with tt.attach(model, run, optimizer=optimizer if is_registered else None, **options):
        for _ in range(steps):
            iterate(model, optimizer)
    return tt.create_trial(run).check()


def sound(model, optimizer):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()


def rules_of(findings):
    return [one.rule for one in findings]


@WATCHES
@REGISTERED
@pytest.mark.parametrize("micro_batches", [1, 3])
def test_a_missing_zero_grad_is_found_even_with_clipping(run, watch, is_registered, micro_batches):
    def iterate(model, optimizer):
        for _ in range(micro_batches):
            loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    findings = train(run, iterate, is_registered=is_registered, watch=watch)
    assert rules_of(findings)[:1] == ["gradients_not_cleared"]
    assert "optimizer.zero_grad()" in findings[0].message
    assert tt.create_trial(run).incidents() == []


def test_a_loss_that_is_detached_from_the_whole_model_is_found(run):
    def iterate(model, optimizer):
        loss_of(model).detach().requires_grad_().backward()
        optimizer.step()

    with pytest.warns(tt.TensortapWarning, match="gradient"):
        findings = train(run, iterate)
    assert rules_of(findings)[:1] == ["no_gradient"]


def zero_through_data(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()


@WATCHES
@REGISTERED
@pytest.mark.parametrize(
    "clear", [nn.Module.zero_grad, lambda m: m.zero_grad(False), zero_through_data]
)
@pytest.mark.parametrize(
    "place", ["before the forward pass", "before backward", "after the update"]
)
def test_any_way_to_clear_the_gradients_is_sound(run, watch, is_registered, clear, place):
    def iterate(model, optimizer):
        def clear_if(is_here):
            if is_here:
                clear(model)

        clear_if(place == "before the forward pass")
        for micro_batch in range(3):
            loss = loss_of(model)
            clear_if(place == "before backward" and micro_batch == 0)
            loss.backward()
        optimizer.step()
        clear_if(place == "after the update")

    assert train(run, iterate, is_registered=is_registered, watch=watch) == []


@WATCHES
@pytest.mark.parametrize("forgets", [False, True])
def test_each_model_of_a_gan_is_judged_by_itself(run, watch, forgets):
    generator, critic = nn.Linear(3, 6), regressor()
    first, second = (torch.optim.SGD(one.parameters(), 0.01) for one in (generator, critic))
    with tt.attach(generator, run, optimizer=first, watch=watch) as hook:
        hook.register_module(critic, "critic")
        hook.register_optimizer(second)
        for _ in range(20):
            for _ in range(5):  # These passes also add to the generator's gradients.
                second.zero_grad()
                critic(generator(torch.randn(8, 3))).square().mean().backward()
                second.step()
            if not forgets:
                first.zero_grad()
            (critic(generator(torch.randn(8, 3))) - 1).square().mean().backward()
            first.step()
    assert (
        rules_of(tt.create_trial(run).check("gradients_not_cleared"))
        == ["gradients_not_cleared"] * forgets
    )


@REGISTERED
@pytest.mark.parametrize("clears", [True, False])
def test_a_missing_optimizer_step_is_found(run, is_registered, clears):
    def iterate(model, optimizer):
        if clears:
            optimizer.zero_grad()
        loss_of(model).backward()

    assert rules_of(train(run, iterate, is_registered=is_registered))[:1] == [
        "optimizer_never_stepped"
    ]


def test_it_is_found_while_the_job_runs_but_long_accumulation_is_not(tmp_path):
    for clears, expected in ((True, ["optimizer_never_stepped"]), (False, [])):
        model, run = regressor(), tmp_path / str(clears)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        with tt.attach(model, run, optimizer=optimizer) as hook:
            for _ in range(100):
                if clears:
                    optimizer.zero_grad()
                loss_of(model).backward()
            hook.flush()
            assert rules_of(tt.create_trial(run).check("optimizer_never_stepped")) == expected
            optimizer.step()


@REGISTERED
@pytest.mark.filterwarnings("ignore:.*an optimizer has stepped in")
def test_a_forgotten_call_of_train_is_found(run, is_registered):
    steps = iter(range(40))

    def iterate(model, optimizer):
        model.train(next(steps) < 10)
        sound(model, optimizer)

    first, *_ = train(run, iterate, is_registered=is_registered)
    assert (first.rule, first.mode, first.step) == ("training_in_eval_mode", tt.modes.EVAL, 0)


@pytest.mark.parametrize(
    ("is_frozen", "expected"), [(False, ["training_in_eval_mode"]), (True, [])]
)
def test_a_loaded_model_in_eval_mode_within_a_new_module(run, is_frozen, expected):
    loaded = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.1), regressor(), nn.Linear(1, 1)).eval()
    model = nn.Sequential(loaded.requires_grad_(not is_frozen), nn.Linear(1, 1))
    assert rules_of(train(run, sound, model)) == expected


@REGISTERED
def test_gradients_in_eval_mode_are_no_training(run, is_registered):
    def iterate(model, optimizer):
        loss_of(model.eval()).backward()  # As for an adversarial example or a saliency map.
        sound(model.train(), optimizer)

    assert train(run, iterate, is_registered=is_registered) == []


@REGISTERED
def test_a_detached_layer_and_those_before_it_are_named(run, is_registered):
    model = regressor()
    model.b.register_forward_hook(lambda _m, _i, output: output.detach())
    (finding,) = train(run, sound, model, is_registered=is_registered)
    assert (finding.rule, finding.layer) == ("no_gradient", "a")
    assert "for 4 parameters (a, b)" in finding.message


@REGISTERED
def test_a_layer_in_no_optimizer_is_named(run, is_registered):
    model = regressor()
    optimizer = torch.optim.Adam(model[:-1].parameters(), 3e-3)
    first, *_ = train(run, sound, model, optimizer, is_registered)
    assert (first.rule, first.layer) == ("no_gradient", "head")
    assert "in no optimizer" in first.message


class WithIdleParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.rare, self.pooler = (
            regressor(),
            nn.Linear(1, 1),
            nn.Sequential(nn.Linear(1, 1)),
        )
        self.teacher, self.calls = copy.deepcopy(self.body), 0

    def forward(self, x):
        self.calls += 1
        with torch.no_grad():
            self.teacher(x)
        y = self.body(x)
        self.pooler(y)
        return y + self.rare(y) / 100 if self.calls == 6 else y  # That step is not saved.


def test_a_pooler_a_teacher_and_a_rare_expert_are_no_fault_and_give_no_warning(run):
    model = WithIdleParts()
    trained = [one for name, one in model.named_parameters() if "teacher" not in name]
    assert train(run, sound, model, torch.optim.Adam(trained, 3e-3)) == []


def test_an_optimizer_that_is_not_registered_counts_too(run):
    model = regressor()
    other = torch.optim.SGD(model.head.parameters(), 0.01)

    def iterate(model, optimizer):
        other.zero_grad()
        sound(model, optimizer)
        other.step()

    assert train(run, iterate, model, torch.optim.Adam(model[:-1].parameters(), 3e-3)) == []


def test_the_share_of_updates_that_round_away_is_measured(run):
    model, shares = regressor().bfloat16(), []

    def iterate(model, optimizer):
        matrices = [model.a.weight, model.b.weight, model.head.weight]
        before = torch.cat([one.detach().flatten() for one in matrices])
        sound(model, optimizer)
        is_same = before == torch.cat([one.flatten() for one in matrices])
        shares.append(
            is_same[torch.cat([one.grad.flatten() for one in matrices]) != 0].double().mean()
        )

    first, *_ = train(run, iterate, model, torch.optim.Adam(model.parameters(), 1e-5))
    assert first.rule == "updates_round_away"
    saved = tt.create_trial(run).tensor("vitals/unchanged_weights").values()
    assert saved == pytest.approx({step: shares[step].item() for step in (0, 1, 2, 4, 8, 16, 32)})


@pytest.mark.parametrize("warms_up", [False, True])
def test_large_updates_in_bfloat16_and_a_warm_up_are_no_fault(run, warms_up):
    model = regressor().bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(
        optimizer, 1e-5 if warms_up else 1, total_iters=10**5
    )
    train(run, lambda *both: (sound(*both), schedule.step()), model, optimizer)
    assert tt.create_trial(run).check("updates_round_away") == []


def test_no_findings_says_what_was_looked_at_and_what_was_not(run):
    train(run, sound)
    output = tensortap("check", run).stdout
    assert "and 40 train steps. The layers were saved at 7 of them." in output
    assert "  replicas_diverged: the run has one worker" in output
    assert "  saturated_activation: it saw no Tanh or Sigmoid layer" in output
    assert "dead_relu" not in output


def test_the_quick_part_of_the_benchmark_meets_its_targets():
    script = Path(__file__).parents[2] / "benchmarks/faults/score.py"
    result = subprocess.run([sys.executable, script, "--quick"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "0 false alarms in 2 healthy jobs" in result.stdout
