"""Loss scaling, checkpoints and wrappers leave the names and values of a plain run."""

import copy

import numpy as np
import pytest
import torch
from support import EVERY_STEP, assert_equal, attach_raw, mlp, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensortap as tt


def assert_same_run(ours, plain):
    ours, plain = tt.create_trial(ours), tt.create_trial(plain)
    assert sorted(ours.tensor_names()) == sorted(plain.tensor_names())
    for name in plain.tensor_names():
        assert ours.tensor(name).steps() == plain.tensor(name).steps(), name
        for step, value in plain.tensor(name).values().items():
            np.testing.assert_allclose(
                ours.tensor(name).value(step), value, 1e-6, 1e-7, err_msg=name
            )


def test_a_scalers_gradients_are_those_of_an_unscaled_run(tmp_path):
    for enabled in (True, False):
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=enabled)
        with attach_raw(model, tmp_path / str(enabled), optimizer=optimizer, scaler=scaler):
            for _ in range(3):
                optimizer.zero_grad()
                scaler.scale(model(torch.randn(3, 4)).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
    assert_same_run(tmp_path / "True", tmp_path / "False")


def test_an_update_that_the_scaler_skips_ends_its_step_and_is_no_alarm(run):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-100)
    with tt.attach(model, run, optimizer=optimizer, scaler=scaler, save_config=EVERY_STEP):
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(10 * model(torch.randn(3, 4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    trial = tt.create_trial(run)
    bias = trial.tensor("gradient/2.bias")
    assert [bias.reduction_value(step, "isinf") for step in trial.steps()] == [2, 0]
    assert trial.first_nonfinite() is None


class Checkpointed(nn.Module):
    """Calls one block twice within a checkpoint, in each of two checkpoints."""

    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.reentrant = None

    def twice(self, x):
        return self.block(self.block(x))

    def forward(self, x):
        x = self.stem(x)
        for _ in range(2):
            plain = self.reentrant is None
            x = self.twice(x) if plain else checkpoint(self.twice, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_add_no_call_and_lose_no_gradient(tmp_path, reentrant):
    plain = Checkpointed()
    model = copy.deepcopy(plain)
    model.reentrant = reentrant
    for name, each in (("plain", plain), ("ours", model)):
        torch.manual_seed(1)
        with attach_raw(each, tmp_path / name):
            train(each, 2)
    assert_same_run(tmp_path / "ours", tmp_path / "plain")


def test_bfloat16_autocast(run):
    model = mlp()
    with attach_raw(model, run):
        with torch.autocast("cpu", torch.bfloat16):
            output = model(torch.randn(3, 4))
        output.sum().backward()
    recorded = tt.create_trial(run).tensor("2_0/output_0")
    assert recorded.dtype(0) == "bfloat16"
    assert_equal(recorded.value(0), output.float())


def test_steps_that_need_no_hooks_leave_the_users_hooks_and_later_steps_alone(run):
    model, calls = mlp(), []
    options = {
        "watch": False,
        "save_config": tt.SaveConfig(save_steps=[2]),
        "include_regex": "input",
    }
    with tt.attach(model, run, **options) as hook:
        train(model, 1)
        model[0].register_forward_hook(lambda *_: calls.append(1))
        hook.step()
        model[0](torch.randn(4))  # Opens step 1.
        train(model, 2)
    assert len(calls) == 3
    assert len(model[0]._forward_hooks) == 1
    trial = tt.create_trial(run)
    assert trial.tensor("0_0/output_0").steps() == trial.tensor("1_0/input_0").steps() == [2]
