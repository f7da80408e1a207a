"""What users bring at the edge of the limits, and past them."""

import numpy as np
import pytest
import torch
from support import attach_raw
from torch import nn

import tensortap as tt


def test_the_longest_name_is_stored_and_searched_and_a_longer_one_refused(run):
    name = "a" * 2048
    with tt.Hook(run) as hook:
        hook.save_scalar(name, 1)
        with pytest.raises(ValueError, match="2048"):
            hook.save_scalar(name + "a", 2)
    trial = tt.create_trial(run)
    assert trial.tensor(name).values() == {0: 1}
    assert trial.tensor_names(regex=r"^(a*)*$") == [name]
    assert trial.tensor_names(regex=r"(a*)*b") == []  # Backtracking would take 2^2048 steps.


def test_the_most_dimensions_are_stored_and_more_are_named(run):
    with tt.Hook(run) as hook:
        hook.save_tensor("most", torch.full([1] * 63 + [2], 3.0))
        hook.save_tensor("more", torch.full([1] * 64 + [2], 3.0))
        hook.step()
        with pytest.warns(tt.TensortapWarning, match="'more'.* over 64 dimensions"):
            assert hook.flush()
    trial = tt.create_trial(run)
    assert trial.tensor("most").shape(0) == (1,) * 63 + (2,)
    assert trial.tensor("most").reduction_value(0, "sum") == 6
    assert trial.tensor_names() == ["most"]


def test_the_most_reductions_are_stored_and_more_are_named(run):
    names = [f"quantile{number / 100:g}" for number in range(4097)]
    model = nn.Identity()
    with tt.attach(model, run, reduction_config=tt.ReductionConfig(names[:-1])) as hook:
        hook.add_collection(tt.Collection("more", "input", tt.ReductionConfig(names)))
        model(torch.tensor([0.0, 100.0]))
        hook.step()
        with pytest.warns(tt.TensortapWarning, match="input_0.* over 4096 reductions"):
            assert hook.flush()
    numbers = tt.create_trial(run).tensor("Identity_0/output_0").reduction_values(0)
    assert list(numbers.values()) == pytest.approx([number / 100 for number in range(4096)])


def test_an_output_is_searched_32_deep_and_a_deeper_one_is_named(run):
    class Nested(nn.Module):
        def forward(self, x, depth):
            for _ in range(depth):
                x = [x]
            return x

    model = Nested()
    with attach_raw(model, run):
        model(torch.ones(1), 32)
        with pytest.warns(tt.TensortapWarning, match="over 32 containers deep"):
            model(torch.ones(1), 100_000)
    trial = tt.create_trial(run)
    assert trial.tensor_names(collection="outputs") == ["Nested_0/output_" + ".".join("0" * 32)]


def test_a_saved_list_that_holds_itself_is_refused(run):
    endless = []
    endless.append(endless)
    with tt.Hook(run) as hook:
        with pytest.raises(tt.TensortapError):
            hook.save_tensor("endless", endless)
        hook.save_tensor("x", np.ones(1))
    assert tt.create_trial(run).tensor_names() == ["x"]


def test_twenty_thousand_losses_take_three_files(run):
    with tt.Hook(run) as hook:
        for step in range(20_000):
            hook.save_scalar("loss", step / 4)
            hook.step()
    assert len(list(run.rglob("*"))) == 3
    assert tt.create_trial(run).tensor("loss").values() == {n: n / 4 for n in range(20_000)}
