"""Steps, modes and schedules."""

import pytest
import torch
from support import EVAL, EVERY_STEP, GLOBAL, PREDICT, TRAIN, attach_raw, mlp, train
from torch import nn

import tensortap as tt


def evaluate(model, steps):
    model.eval()
    with torch.no_grad():
        for _ in range(steps):
            model(torch.randn(3, 4))
    model.train()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (tt.SaveConfig(), [0, 100]),
        (tt.SaveConfig(save_interval=50), [0, 50, 100]),
        (tt.SaveConfig(save_steps=[7, 3]), [3, 7]),
        (tt.SaveConfig(save_steps=[3], save_interval=60), [0, 3, 60]),
        (tt.SaveConfig(save_interval=10, start_step=15, end_step=40), [20, 30]),
        (tt.SaveConfig(start_step=1), [100]),
        (tt.SaveConfig(save_steps=[]), []),
    ],
)
def test_schedules(run, config, expected):
    model = mlp()
    with tt.attach(model, run, save_config=config):
        train(model, 101)
    assert tt.create_trial(run).steps() == expected


def test_the_mode_follows_the_training_flag_and_each_counts_its_own_steps(run):
    model = mlp()
    with attach_raw(model, run):
        train(model, 2)
        evaluate(model, 2)
        train(model, 1)
        evaluate(model, 1)
    trial = tt.create_trial(run)
    assert trial.modes() == [TRAIN, EVAL]
    assert (trial.steps(), trial.steps(EVAL), trial.steps(GLOBAL)) == (
        [0, 1, 2],
        [0, 1, 2],
        [*range(6)],
    )
    assert [trial.mode(step) for step in range(6)] == [TRAIN, TRAIN, EVAL, EVAL, TRAIN, EVAL]
    assert [trial.mode_step(step) for step in range(6)] == [0, 1, 0, 1, 2, 2]
    assert trial.tensor("0.weight").steps(EVAL) == [0, 2]
    assert trial.tensor("gradient/0.weight").steps(GLOBAL) == [0, 1, 4]


def test_steps_that_saved_nothing_are_still_numbered(run):
    model = mlp()
    by_mode = {EVAL: tt.SaveConfig(save_steps=[4])}
    with tt.attach(
        model, run, save_config=tt.SaveConfig(save_interval=7, mode_save_configs=by_mode)
    ):
        for _ in range(2):
            train(model, 5)
            evaluate(model, 3)
    trial = tt.create_trial(run)
    assert (trial.steps(), trial.steps(EVAL), trial.steps(GLOBAL)) == ([0, 7], [4], [0, 10, 14])
    assert [trial.global_step(EVAL, step) for step in range(6)] == [5, 6, 7, 13, 14, 15]
    with pytest.raises(tt.TensortapError, match=r"no TRAIN step 10\. Its last is 9"):
        trial.global_step(TRAIN, 10)


def test_set_mode_overrides_the_flag(run):
    model = mlp()
    with attach_raw(model, run) as hook:
        hook.set_mode(PREDICT)
        model(torch.randn(4))
        hook.set_mode("predict")
        model(torch.randn(4))
    trial = tt.create_trial(run)
    assert trial.modes() == [PREDICT]
    assert trial.steps() == trial.tensor("0_0/output_0").steps() == [0, 1]


def test_a_step_lasts_until_every_optimizer_has_stepped(run):
    model = mlp()
    first, second = (torch.optim.SGD(model[i].parameters(), 0.1) for i in (0, 2))
    with attach_raw(model, run, optimizer=first) as hook:
        hook.register_optimizer(second)
        for _ in range(2):
            train(model, 1, first)
            train(model, 1, second)
    trial = tt.create_trial(run)
    assert trial.steps() == trial.tensor("0_1/output_0").steps() == [0, 1]


def test_evaluating_ends_a_step_whose_optimizer_has_not_stepped(run):
    model = mlp()
    with attach_raw(model, run, optimizer=torch.optim.SGD(model.parameters(), 0.1)):
        train(model, 2)
        evaluate(model, 2)
    trial = tt.create_trial(run)
    assert (trial.steps(), trial.steps(EVAL)) == ([0], [0, 1])


def test_a_step_that_never_ends_gets_one_warning(run):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.warns(tt.TensortapWarning) as caught, tt.attach(model, run, optimizer=optimizer):
        train(model, 1100)
    assert ["1000 forwards" in str(warning.message) for warning in caught] == [True]


def test_step_with_nothing_open_does_nothing(run):
    model = mlp()
    with attach_raw(model, run) as hook:
        for _ in range(2):
            hook.step()
            train(model, 1)
            hook.step()
    assert tt.create_trial(run).steps() == [0, 1]


def test_without_auto_step_everything_up_to_a_step_is_one_even_nothing(run):
    model = mlp()
    with attach_raw(model, run, auto_step=False) as hook:
        train(model, 2)
        hook.step()
        hook.step()
        train(model, 1)
    trial = tt.create_trial(run)
    assert trial.steps() == [0, 2]
    assert trial.tensor("0_1/output_0").steps() == [0]


def test_a_call_of_a_submodule_opens_a_step(run):
    model = mlp()
    with attach_raw(model, run) as hook:
        train(model, 1)
        hook.step()
        model[0](torch.randn(4)).sum().backward()
        hook.step()
    trial = tt.create_trial(run)
    assert trial.tensor("0_0/output_0").steps() == trial.tensor("2.weight").steps() == [0, 1]
    assert trial.tensor("2_0/output_0").steps() == [0]


def test_a_root_that_calls_itself_stays_in_one_step(run):
    class Countdown(nn.Module):
        def forward(self, x):
            return x if x == 0 else self(x - 1) + 10

    model = Countdown()
    with attach_raw(model, run):
        model(torch.tensor(2))
        model(torch.tensor(0))
    trial = tt.create_trial(run)
    assert trial.steps() == [0, 1]
    assert [trial.tensor(f"Countdown_{call}/output_0").value(0) for call in range(3)] == [20, 10, 0]


def test_resuming_replaces_the_abandoned_steps(run):
    def record(steps, label, **options):
        with tt.Hook(run, save_config=EVERY_STEP, **options) as hook:
            for step in steps:
                hook.set_mode(TRAIN)
                hook.save_scalar(label, step)
                hook.save_scalar("x", step)
                hook.step()
                if step % 50 == 49:
                    hook.set_mode(EVAL)
                    hook.save_scalar("score", len(label))

    record(range(150), "first")
    record(range(100, 120), "second", resume_from_step=100)
    record(range(120, 150), "the third", resume_from_step=120)
    trial = tt.create_trial(run)
    assert trial.tensor("x").values() == {step: step for step in range(150)}
    assert trial.tensor("first").steps() == list(range(100))
    assert trial.tensor("score").values() == {0: 5, 1: 5, 2: 9}
    assert trial.steps(GLOBAL) == list(range(153))
