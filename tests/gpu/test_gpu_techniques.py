"""Loss scaling and activation checkpointing on a GPU."""

import copy

import numpy as np
import pytest
import torch
from device_jobs import (
    TEN_ONLY,
    DeviceHooks,
    Training,
    are_finite,
    assert_same_weights,
    doubles,
    network,
)
from faults import FAULTS, NAN, find
from support import EVERY_STEP, RAW, TEN, assert_equal, assert_statistics
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensortap as tt

WATCHES = ["light", "full"]


class ScaledTraining(Training):
    """`gradients` has the unscaled gradient of the first weight at each step."""

    def __init__(self, model, device, x=None, **scaling):
        super().__init__(model, device, x=x)
        self.scaler, self.gradients = torch.amp.GradScaler(device.type, **scaling), []

    def attach(self, run, **options):
        return super().attach(run, scaler=self.scaler, **options)

    def backward(self):
        self.optimizer.zero_grad()
        with torch.autocast(self.x.device.type, torch.float16):
            loss = self.loss()
        self.scaler.scale(loss).backward()

    def train(self, steps=1):
        for _ in range(steps):
            self.backward()
            self.gradients.append(doubles(self.model[0].weight.grad) / self.scaler.get_scale())
            self.scaler.step(self.optimizer)
            self.scaler.update()


@pytest.mark.parametrize("watch", WATCHES)
def test_an_overflow_that_the_scaler_skips_is_no_alarm(gpu, run, watch):
    job = ScaledTraining(network(), gpu.device, init_scale=2.0**24)
    twin = ScaledTraining(copy.deepcopy(job.model), gpu.device, job.x, init_scale=2.0**24)
    config = tt.SaveConfig(save_interval=3)
    with job.attach(run, on_nonfinite="raise", watch=watch, save_config=config):
        job.train(12)
    twin.train(12)
    assert 2.0**12 < job.scaler.get_scale() < 2.0**24  # Some steps were skipped, and some not.
    assert_same_weights(job.model, twin.model)
    trial = tt.create_trial(run)
    assert trial.first_nonfinite() is None
    assert trial.tensor("gradient/0.weight").steps() == [0, 3, 6, 9]


@pytest.mark.parametrize("watch", WATCHES)
def test_saved_gradients_are_unscaled(gpu, run, watch):
    job = ScaledTraining(network(), gpu.device, init_scale=64.0, growth_interval=1)
    plain = DeviceHooks(job.model)
    with job.attach(run, save_config=EVERY_STEP, watch=watch):
        gpu.lag(0.01)
        job.train(3)
    trial = tt.create_trial(run)
    for step, gradient in enumerate(job.gradients):
        assert_statistics(trial.tensor("gradient/0.weight").reduction_values(step), gradient)
    for name, tensor in plain.seen.items():
        values = doubles(tensor) / (256 if name.startswith("gradient/") else 1)
        assert_statistics(trial.tensor(name).reduction_values(2), values)
        edges, counts = trial.tensor(name).histogram(2)
        assert counts.tolist() == np.histogram(values, edges)[0].tolist()
        assert counts.sum() == values.size


def test_raw_gradients_are_unscaled(gpu, run):
    job = ScaledTraining(network(), gpu.device, init_scale=64.0)
    with job.attach(run, reduction_config=RAW):
        job.train()
    recorded = tt.create_trial(run).tensor("gradient/0.weight").value(0)
    assert_equal(recorded, job.gradients[0].astype("float32"))


def test_unscaling_makes_no_copy(mock, run):
    def backward_counts(job):
        job.train()
        mock.reset()
        job.backward()
        return mock.counters

    job = ScaledTraining(network(), mock.device, init_scale=64.0)
    plain = backward_counts(ScaledTraining(network(), mock.device, init_scale=64.0))
    config = tt.ReductionConfig([*TEN, "histogram"])
    with job.attach(run, save_config=EVERY_STEP, reduction_config=config):
        counts = backward_counts(job)
    assert (counts.ops, counts.bytes_read, counts.host_waits) == (plain.ops, plain.bytes_read, 0)


@pytest.mark.parametrize("watch", WATCHES)
def test_the_steps_before_an_alarm_are_unscaled(gpu, run, watch):
    job = ScaledTraining(network(), gpu.device, init_scale=2.0, growth_interval=1)
    findings = []
    with job.attach(run, on_nonfinite=findings.append, watch=watch):
        job.train(9)
        job.x.fill_(NAN)
        gpu.lag(0.01)
        job.train(2)
    assert [(one.step, one.phase) for one in findings] == [(9, "input")]
    assert are_finite(job.model)
    recorded = tt.create_trial(run).tensor("gradient/0.weight")
    assert recorded.steps() == list(range(11))
    for step in range(10):
        assert_statistics(recorded.reduction_values(step), job.gradients[step])


def checkpoint_blocks(model, reentrant):
    def forward(x):
        for block in model[:2]:
            x = checkpoint(block, x.requires_grad_(), use_reentrant=reentrant)
        return model[2](x)

    model.forward = forward


@pytest.mark.parametrize("watch", WATCHES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_have_the_values_of_plain_ones(gpu, run, reentrant, watch):
    blocks = [nn.Sequential(nn.Linear(33, 33), nn.Tanh()) for _ in range(2)]
    job = Training(nn.Sequential(*blocks, nn.Linear(33, 5)), gpu.device)
    twin = Training(copy.deepcopy(job.model), gpu.device, x=job.x.clone())
    plain = DeviceHooks(twin.model)
    twin.train(2)
    checkpoint_blocks(job.model, reentrant)
    with job.attach(run, save_config=EVERY_STEP, reduction_config=TEN_ONLY, watch=watch):
        job.train(2)
    plain.assert_recorded(run, 1)
    assert not tt.create_trial(run).has_tensor("0.0_1/output_0")


@pytest.mark.parametrize(
    ("watch", "fault", "expected"),
    [
        ("light", "a layer's forward", ("forward", "1")),
        ("light", "a layer's backward", ("backward", "1")),
        ("full", "a layer's forward", ("forward", "1.middle")),
        ("full", "a layer's backward", ("backward", "1.middle")),
    ],
)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_fault_in_a_checkpointed_block(gpu, run, reentrant, watch, fault, expected):
    def prepare(job, _hook):
        checkpoint_blocks(job.model, reentrant)

    finding = find(run, FAULTS[fault][0], prepare, device=gpu.device, watch=watch)
    assert (finding.phase, finding.layer) == expected
