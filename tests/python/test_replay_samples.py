"""Which samples a replay blames, and when it blames none."""

from functools import partial

import pytest
import torch
from incident_jobs import huge_inputs, record, regressor, train_on, wrong_targets
from torch import nn
from torch.nn import functional as F

import tensortap as tt

pytestmark = pytest.mark.filterwarnings("ignore::tensortap.TensortapWarning")


class Computes(nn.Linear):
    """A layer of 4 features, whose forward is the given function."""

    def __init__(self, function):
        super().__init__(4, 4, bias=False)
        self.function = function

    def forward(self, *arguments):
        return self.function(super().forward, *arguments)


def replay_one_step(run, function, *arguments):
    train_on(Computes(function), run, [arguments], torch.mean)
    return tt.replay(Computes(function), run)


@pytest.mark.parametrize("fault", [huge_inputs, wrong_targets])
@pytest.mark.parametrize("watch", ["full", "light"])
def test_a_spike_is_traced_to_its_samples_and_its_micro_batch(run, fault, watch):
    faults = {(40, 1): partial(fault, rows=[3, 11])}
    record(run, 45, faults, micro_batches=3, snapshot=True, watch=watch)
    result = tt.replay(regressor(), run)
    assert (result.reproduced, result.samples, result.micro_batch) == (True, [3, 11], 1)
    assert result.op is None


def test_a_spike_is_traced_through_batch_norm(run):
    def make():
        return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))

    record(run, 65, {60: partial(wrong_targets, rows=[9])}, make(), snapshot=True)
    assert tt.replay(make(), run).samples == [9]


def test_a_sample_without_labels_is_not_blamed_for_the_fault_of_another(run):
    def function(linear, x, labels):
        y = linear(x)
        return F.cross_entropy((y / y.norm(dim=-1, keepdim=True)).flatten(0, 1), labels.flatten())

    x, labels = torch.randn(8, 3, 4), torch.randint(4, (8, 3))
    x[5], labels[2] = 0, -100
    result = replay_one_step(run, function, x, labels)
    assert (result.op, result.samples) == ("div", [5])


def test_a_statistic_of_the_batch_does_not_make_all_samples_guilty(run):
    def function(linear, x, scale):
        y = linear(x)
        return (y - y.mean(0)) / y.std(0) * scale.log()[:, None]

    scale = torch.ones(8)
    scale[3] = -1
    result = replay_one_step(run, function, torch.randn(8, 4), scale)
    assert (result.op, result.samples) == ("log", [3])


def test_two_samples_that_fail_only_together_are_both_named(run):
    def function(linear, x):
        first, second = linear(x)[torch.triu_indices(len(x), len(x), 1)]
        return (first - second).square().sum(1).sqrt()

    x = torch.randn(8, 4)
    x[6] = x[1]
    result = replay_one_step(run, function, x)
    assert (result.op, result.samples) == ("sqrt", [1, 6])


def test_a_fault_of_every_sample_is_told_so(run):
    result = replay_one_step(run, lambda linear, x: (-linear(x).abs()).log(), torch.randn(5, 4))
    assert result.samples == [0, 1, 2, 3, 4]
    assert "Each of the 5 samples" in result.message


def test_a_scalar_output_need_not_be_the_loss(run):
    def function(linear, x):
        y = linear(x)
        return y.square().sum(1).sqrt(), y.square().mean()

    x = torch.randn(6, 4)
    x[4] = 0
    train_on(Computes(function), run, [(x,)], lambda outputs: outputs[0].mean() + outputs[1])
    result = tt.replay(Computes(function), run)
    assert (result.op, result.samples) == ("sqrt", [4])


def test_a_causal_mask_is_no_batch_even_if_it_has_a_row_for_each_sample(run):
    def function(linear, x, is_future, is_padding):
        scores = linear(x) @ x.mT
        return scores.masked_fill(is_future | is_padding[:, None], -torch.inf).softmax(-1) @ x

    is_padding = torch.zeros(6, 6, dtype=torch.bool)
    is_padding[2, 0] = True
    is_future = torch.ones(6, 6, dtype=torch.bool).triu(1)
    result = replay_one_step(run, function, torch.randn(6, 6, 4), is_future, is_padding)
    assert (result.op, result.samples) == ("softmax", [2])


def test_the_channels_of_a_list_of_images_are_not_taken_for_samples(run):
    images = [torch.rand(3, 5, 4), torch.rand(3, 7, 4)]
    images[1][2, 0] = 0

    def function(linear, images):
        return torch.stack([linear(image).abs().log().mean() for image in images])

    result = replay_one_step(run, function, images)
    assert (result.op, result.samples) == ("log", [])
    assert "could not split" in result.message


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(2, 3, bias=False)

    def forward(self, x):
        return self.rnn(x)[0].abs().log()


@pytest.mark.parametrize("length", [5, 4])
def test_the_samples_of_a_sequence_model_may_be_its_second_dimension(run, length):
    x = torch.randn(length, 4, 2)
    x[:, 3] = 0
    train_on(TimeFirst(), run, [(x,)])
    assert tt.replay(TimeFirst(), run).samples == [3]


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2)

    def forward(self, x, is_padding):
        return self.attention(x, x, x, key_padding_mask=is_padding)[0]


@pytest.mark.parametrize(("length", "expected"), [(5, [1]), (6, [])])
def test_a_padding_mask_has_the_samples_first_in_any_model(run, length, expected):
    is_padding = torch.zeros(6, length, dtype=torch.bool)
    is_padding[1] = True
    train_on(Attends(), run, [(torch.randn(length, 6, 4), is_padding)])
    result = tt.replay(Attends(), run)
    assert (result.op, result.samples) == ("softmax", expected)


def test_a_short_sample_counts_for_as_little_in_a_spike_as_in_the_loss(run):
    def function(linear, x, labels):
        return {"loss": F.cross_entropy((3 * x + linear(x) / 100).flatten(0, 1), labels.flatten())}

    batches = [(F.one_hot(y, 4).float(), y) for y in torch.randint(4, (31, 8, 50))]
    _, labels = batches[30]
    labels[[1, 5]] = (labels[[1, 5]] + 1) % 4
    labels[1, 1:] = -100
    train_on(Computes(function), run, batches, lambda outputs: outputs["loss"])
    assert tt.replay(Computes(function), run).samples == [5]
