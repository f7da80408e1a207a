"""Healthy runs give no finding."""

import pytest
import torch
from support import EVERY_STEP
from torch import nn
from training import Gpt, cnn, counting, cross_entropy, dense, digits, fit

import tensortap as tt

OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters, 3e-3),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.03, momentum=0.9),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("make", [dense, cnn, Gpt], ids=["mlp", "cnn", "gpt"])
def test_a_healthy_run_has_no_finding(run, make, optimizer):
    model = make()
    data = counting() if make is Gpt else digits()
    trial = fit(model, run, OPTIMIZERS[optimizer](model.parameters()), data=data)
    losses = trial.tensor("loss").values()
    assert losses[209] < losses[0] * 0.8
    assert trial.check() == []


@pytest.mark.parametrize("fill", [-torch.inf, -1e9, torch.finfo(torch.float32).min])
def test_masks_are_no_fault_when_everything_is_saved(run, fill):
    trial = fit(
        Gpt(fill=fill), run, data=counting(), steps=8, save_all=True, save_config=EVERY_STEP
    )
    mask = trial.tensor("blocks.0.mask_0/output_0").reduction_values(0)
    assert mask["isinf"] > 0 or mask["min"] <= -1e9
    assert trial.check() == []


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"save_all": True},
        {"save_all": True, "reduction_config": tt.ReductionConfig(["isnan", "isinf", "l2"])},
        {"include_collections": "weights"},
    ],
    ids=["all", "without zeros", "without gradients"],
)
@pytest.mark.parametrize("mask", [[-torch.inf, 0], [-torch.inf, 0.5], [-torch.inf]], ids=str)
def test_a_parameter_that_holds_a_mask_is_no_fault(run, steps, options, mask):
    model = Gpt()
    model.mask_weight = nn.Parameter(torch.tensor(mask), requires_grad=False)
    trial = fit(model, run, data=counting(), steps=steps, save_config=EVERY_STEP, **options)
    assert trial.tensor("mask_weight").reduction_value(0, "isinf") == 1
    assert trial.check() == []


def test_a_bias_before_batch_norm_and_a_head_that_starts_at_zero_are_no_fault(run):
    model = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    nn.init.zeros_(model[3].weight)
    trial = fit(model, run, torch.optim.SGD(model.parameters(), 0.05), save_all=True)
    assert model[0].bias.grad.abs().max() < 1e-7
    assert trial.check() == []


def test_a_model_that_has_converged_is_no_fault(run):
    x = torch.randn(1800, 64)
    x[:, 0] += 10 * x[:, 0].sign()
    model = nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    data = x, (x[:, :1] > 0).float()
    trial = fit(model, run, optimizer, data=data, steps=301, loss_of=nn.functional.mse_loss)
    assert model[0].weight.grad.abs().mean() < 1e-7
    assert trial.check() == []


def test_accumulation_without_a_registered_optimizer_is_no_fault(run):
    model, (x, y) = dense(), digits()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with tt.attach(model, run, save_config=EVERY_STEP):
        for step in range(40):
            cross_entropy(model(x[step::40]), y[step::40]).backward()
            if step % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
    assert tt.create_trial(run).check() == []
