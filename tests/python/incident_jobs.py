"""A small regression job whose steps can be spoiled, for the tests of incidents."""

import warnings
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F

import tensortap as tt

BATCH = 16


def regressor():
    layers = {"a": nn.Linear(6, 24), "act": nn.ReLU(), "b": nn.Linear(24, 24)}
    return nn.Sequential(OrderedDict(**layers, act2=nn.ReLU(), head=nn.Linear(24, 1)))


def batch(size=BATCH):
    x = torch.randn(size, 6)
    return x, x.sum(1, keepdim=True) / 3 + torch.randn(size, 1) / 2


def huge_inputs(x, y, rows=slice(None)):
    x[rows] *= 100


def wrong_targets(x, y, rows=slice(None)):
    y[rows] += 30


def nan_input(x, y, rows=2):
    x[rows, 0] = torch.nan


def fit(model, optimizer, hook, steps, faults=(), micro_batches=1):
    """The README's loop. `faults` maps a step, or a step and a micro-batch, to a function."""
    faults, losses = dict(faults), []
    for step in range(steps) if isinstance(steps, int) else steps:
        optimizer.zero_grad()
        total = 0
        for micro_batch in range(micro_batches):
            x, y = batch()
            if fault := faults.get(step, faults.get((step, micro_batch))):
                fault(x, y)
            loss = F.mse_loss(model(x), y) / micro_batches
            loss.backward()
            total += loss.detach()
        optimizer.step()
        hook.save_scalar("loss", total)
        losses.append(total.item())
    return losses


def record(run, steps, faults=(), model=None, micro_batches=1, **options):
    """Returns the model and the warnings."""
    model = model or regressor()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tt.TensortapWarning)
        with tt.attach(model, run, optimizer=optimizer, **options) as hook:
            fit(model, optimizer, hook, steps, faults, micro_batches)
    return model, [one.message.text for one in caught if one.category is tt.TensortapWarning]


def gradient_norm(model):
    squares = (p.grad.double().square().sum() for p in model.parameters() if p.grad is not None)
    return float(sum(squares)) ** 0.5


def train_on(model, run, batches, loss=lambda output: output.square().mean(), **options):
    """Each batch is the arguments of one step."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with tt.attach(model, run, optimizer=optimizer, snapshot=True, **options):
        for arguments in batches:
            optimizer.zero_grad()
            loss(model(*arguments)).backward()
            optimizer.step()
