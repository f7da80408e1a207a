"""The reductions kurtosis, abs_argmax, exponents and channel_rms, and `observe`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import EVERY_STEP, LAYOUTS, OUTLIERS, RAW, assert_outliers, mlp, with_outliers
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensortap as tt


def observed(run, values, config=OUTLIERS):
    with tt.Hook(run, reduction_config=config, save_config=EVERY_STEP) as hook:
        for value in values:
            hook.observe("x", value)
            hook.step()
    return tt.create_trial(run).tensor("x")


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str
)
@pytest.mark.parametrize(
    "config", [OUTLIERS, RAW, tt.ReductionConfig(["kurtosis", "abs_argmax", "exponents"])]
)
def test_they_equal_numpys_in_any_layout(run, dtype, config):
    views = [layout(with_outliers().to(dtype)) for layout in LAYOUTS.values()]
    recorded = observed(run, views, config)
    for step, view in enumerate(views):
        if config is RAW:
            recorded.reduction_values = lambda step, worker: {
                name: recorded.reduction_value(step, name) for name in ("kurtosis", "abs_argmax")
            }
        assert_outliers(
            recorded, step, view.double().numpy(), with_channels=config in (OUTLIERS, RAW)
        )


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_tensor_gives_those_of_its_dense_form(run):
    dense = torch.randn(9, 7) * (torch.rand(9, 1) < 0.5) * (torch.rand(9, 7) < 0.7)
    recorded = observed(run, [dense.to_sparse(), dense.to_sparse(1), dense.to_sparse_csr()])
    for step in range(3):
        assert_outliers(recorded, step, dense.double().numpy())


def test_tensors_without_spread_or_without_finite_elements(run):
    recorded = observed(
        run, [torch.full((3,), -2.0), torch.full((2, 2), torch.nan), torch.empty(0, 2), 5]
    )
    np.testing.assert_equal(recorded.reduction_values(0), {"kurtosis": np.nan, "abs_argmax": 0})
    assert isinstance(recorded.reduction_value(0, "abs_argmax"), int)
    for step in (1, 2):
        assert np.isnan(
            [*recorded.reduction_values(step).values(), *recorded.channel_rms(step)]
        ).all()
        assert not recorded.exponents(step).any()
    assert recorded.channel_rms(3).tolist() == [5]


def test_a_vector_is_not_read_as_a_number_and_a_missing_one_says_what_to_record(run):
    recorded = observed(run, [torch.ones(2)], tt.ReductionConfig(["exponents"]))
    with pytest.raises(ValueError, match=r"Use exponents\(\)"):
        recorded.reduction_value(0, "exponents")
    with pytest.raises(tt.TensortapError, match=r"'channel_rms' .* Add it to the ReductionConfig"):
        recorded.channel_rms(0)


@pytest.mark.parametrize(
    "place", ["before the forward pass", "within a checkpoint", "after the update"]
)
def test_an_observed_value_follows_the_schedule_and_is_reduced(run, place):
    model = nn.Sequential(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def observe(here):
        if here == place:
            hook.observe("router/load", torch.tensor([step, 0, -1]))

    def forward(x):
        observe("within a checkpoint")
        return model[0](x)

    model.forward = lambda x: checkpoint(forward, x, use_reentrant=False)
    with tt.attach(model, run, optimizer=optimizer) as hook:
        for step in range(10):  # noqa: B007
            observe("before the forward pass")
            optimizer.zero_grad()
            model(torch.randn(3, 4)).sum().backward()
            optimizer.step()
            observe("after the update")
    trial = tt.create_trial(run)
    assert trial.tensor_names(collection="default") == ["router/load"]
    table = trial.table(regex="router")
    assert table.steps == table["max"][0].tolist() == [0, 1, 2, 4, 8]
    with pytest.raises(tt.TensortapError, match="raw value"):
        trial.tensor("router/load").value(0)


def test_the_example_finds_the_published_outliers_of_gpt2_and_bert(tmp_path):
    example = Path(__file__).parents[2] / "examples/outliers.py"
    output = subprocess.run(
        [sys.executable, example], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    of_gpt2, of_bert = output.splitlines()
    assert "2,4" in of_gpt2
    assert "token 0, channel 447" in of_gpt2
    assert "[308, 381]" in of_bert
