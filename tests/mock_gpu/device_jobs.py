"""Training jobs whose steps never wait for their device, and references for their values."""

import numpy as np
import torch
from faults import Job
from support import TEN, PlainHooks, assert_statistics
from torch import nn

import tensortap as tt

TEN_ONLY = tt.ReductionConfig(TEN)


def doubles(tensor):
    return tensor.detach().cpu().double().numpy()


def bytes_of(*tensors):
    return sum(tensor.nbytes for tensor in tensors)


def are_finite(model):
    return all(np.isfinite(doubles(parameter)).all() for parameter in model.parameters())


def assert_same_weights(model, twin):
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        np.testing.assert_array_equal(doubles(ours), doubles(theirs))


def resident_job(device):
    """The job of faults.py with one batch that stays on the device, since copying one waits."""
    job = Job(device)
    job.x = job.batch()
    job.batch = lambda: job.x
    return job


def network(width=65):
    layers = nn.Linear(33, width), nn.LayerNorm(width), nn.ReLU(inplace=True), nn.Linear(width, 5)
    return nn.Sequential(*layers)


def deep_network(depth):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(33, 33), nn.Tanh())]
    return nn.Sequential(*layers, nn.Linear(33, 5))


class Training:
    def __init__(self, model, device, dtype=torch.float32, x=None):
        self.model = model.to(device, dtype)
        self.x = (torch.randn(17, 33).to(dtype) if x is None else x).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)

    def attach(self, run, **options):
        return tt.attach(self.model, run, optimizer=self.optimizer, **options)

    def loss(self):
        return self.model(self.x).float().square().mean()

    def backward(self):
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        return loss.detach()

    def train(self, steps=1):
        for _ in range(steps):
            loss = self.backward()
            self.optimizer.step()
        return loss


class DeviceHooks(PlainHooks):
    """Keeps its copies on the device, so that it does not wait. It sees the parameters too."""

    def __init__(self, model):
        super().__init__(model)
        model.register_forward_pre_hook(self.begin)
        for name, parameter in model.named_parameters():
            parameter.register_post_accumulate_grad_hook(
                lambda parameter, name=name: self.keep(f"gradient/{name}", parameter.grad)
            )

    def begin(self, model, _inputs):
        self.calls.clear()
        for name, parameter in model.named_parameters():
            self.keep(name, parameter)

    def keep(self, name, tensor):
        self.seen[name] = tensor.detach().clone()

    def assert_recorded(self, run, step):
        """The last step that ran is in the run as `step`."""
        trial = tt.create_trial(run)
        assert self.seen
        for name, tensor in self.seen.items():
            assert_statistics(trial.tensor(name).reduction_values(step), doubles(tensor))
