"""Optimizers as people use them, against what the loop itself sees."""

import copy

import numpy as np
import pytest
import torch
from support import EVAL, TRAIN, array, assert_equal, attach_raw, mlp, train
from torch import nn

import tensortap as tt


def snapshot(model, prefix="", of=lambda parameter: parameter):
    return {prefix + name: array(of(parameter)) for name, parameter in model.named_parameters()}


def gradients(model, prefix=""):
    return snapshot(model, f"gradient/{prefix}", lambda parameter: parameter.grad)


def updates(model, before, prefix=""):
    return {f"update/{name}": now - before[name] for name, now in snapshot(model, prefix).items()}


def assert_steps(run, expected):
    trial = tt.create_trial(run)
    assert trial.steps() == list(range(len(expected)))
    for step, values in enumerate(expected):
        for name, value in values.items():
            assert_equal(trial.tensor(name).value(step), value)
    return trial


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_micro_batches_with_clipping(run, kind, scaled):
    model, expected = mlp(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, **{kind: True})
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    with attach_raw(model, run, optimizer=optimizer, scaler=scaler):
        for _ in range(2):
            optimizer.zero_grad(set_to_none=False)
            for x in torch.randn(3, 2, 4):
                scaler.scale(model(x).square().mean()).backward()
            scaler.unscale_(optimizer)
            seen = snapshot(model) | gradients(model)
            assert nn.utils.clip_grad_norm_(model.parameters(), 1e-3) > 1e-3
            scaler.step(optimizer)
            scaler.update()
            for name, parameter in model.named_parameters():
                for key, value in optimizer.state[parameter].items():
                    seen[f"optimizer/{name}/{key}"] = array(value)
            expected.append(seen | updates(model, seen))
    assert assert_steps(run, expected).tensor("0_2/output_0").steps() == [0, 1]


@pytest.mark.parametrize("explicit", [False, True])
def test_all_evaluations_of_a_closure_are_one_step(run, explicit):
    model, x, expected, calls = mlp(), torch.randn(5, 4), [], []
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

    def closure():
        calls[-1] += 1
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    with attach_raw(model, run, optimizer=optimizer) as hook:
        for _ in range(3):
            before = snapshot(model)
            calls.append(0)
            optimizer.step(closure)
            expected.append(before | gradients(model) | updates(model, before))
            if explicit:
                hook.step()
    trial = assert_steps(run, expected)
    assert [len(trial.tensor_names(step=s, regex="^0_.*output")) for s in range(3)] == calls
    assert min(calls) > 1


def test_a_gan_is_one_step_for_both_updates(run):
    generator, critic, expected = mlp(), nn.Sequential(nn.Linear(2, 1)), []
    optimizers = [torch.optim.Adam(model.parameters(), 0.1) for model in (generator, critic)]
    with attach_raw(generator, run, optimizer=optimizers[0]) as hook:
        hook.register_module(critic, "critic")
        hook.register_optimizer(optimizers[1])
        for _ in range(3):
            seen = snapshot(generator) | snapshot(critic, "critic.")
            critic.requires_grad_(True).zero_grad()
            fake = generator(torch.randn(3, 4)).detach()
            (critic(fake) - critic(torch.randn(3, 2))).square().mean().backward()
            seen |= gradients(critic, "critic.")
            optimizers[1].step()
            critic.requires_grad_(False)
            generator.zero_grad()
            verdict = critic(generator(torch.randn(3, 4)))
            verdict.mean().backward()
            optimizers[0].step()
            seen |= gradients(generator) | {"critic_2/output_0": array(verdict)}
            expected.append(seen | updates(generator, seen) | updates(critic, seen, "critic."))
    assert_steps(run, expected)


def test_a_scale_that_changes_between_two_updates_of_a_step(run):
    first, second = mlp(), mlp()
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (first, second)]
    scaler, seen = torch.amp.GradScaler("cpu", growth_interval=1), {}
    with attach_raw(first, run, optimizer=optimizers[0], scaler=scaler) as hook:
        hook.register_module(second, "second")
        hook.register_optimizer(optimizers[1], scaler)
        for model, optimizer, prefix in zip(
            (first, second), optimizers, ("", "second."), strict=True
        ):
            scaler.scale(model(torch.randn(3, 4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            seen |= gradients(model, prefix)
    assert_steps(run, [seen])


def test_gradients_that_the_loop_sets_itself_are_taken_at_the_update(run):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach_raw(model, run, optimizer=optimizer):
        found = torch.autograd.grad(model(torch.randn(3, 4)).sum(), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), found, strict=True):
            parameter.grad = gradient
        optimizer.step()
    assert_steps(run, [gradients(model)])


def test_the_scale_of_each_step_is_stored(run):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=1)
    with attach_raw(model, run, optimizer=optimizer, scaler=scaler):
        for _ in range(3):
            scaler.scale(model(torch.randn(3, 4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    table = tt.create_trial(run).to_dataframe(regex="^gradient/0.bias")
    assert table["loss_scale"].tolist() == [8, 16, 32]


def test_resuming_from_100_replaces_the_steps_up_to_150(run):
    def session(model, steps, **options):
        losses = {}
        with tt.attach(model, run, **options) as hook:
            for step in steps:
                (losses[step],) = train(model.train(), 1)
                hook.save_scalar("loss", losses[step])
                if step % 25 == 24:
                    model.eval()(torch.randn(3, 4))
                    hook.save_scalar("val_loss", step)
        return losses

    model = mlp()
    first = session(copy.deepcopy(model), range(150))
    second = session(model, range(100, 130), resume_from_step=100)
    trial = tt.create_trial(run)
    wanted = [*(first[step] for step in range(100)), *second.values()]
    np.testing.assert_array_equal(list(trial.tensor("loss").values(TRAIN).values()), wanted)
    assert trial.tensor("val_loss").values(EVAL) == {0: 24, 1: 49, 2: 74, 3: 99, 4: 124}
    assert trial.global_step(TRAIN, 129) == 134
