"""What a step asks of the GPU, as the mock counts it."""

import copy

import pytest
import torch
from device_jobs import TEN_ONLY, Training, bytes_of, deep_network
from faults import NAN
from support import EVERY_STEP
from torch import nn

import tensortap as tt

OUTPUT_BYTES = 17 * 5 * 4


def counted(mock, job, run=None, **options):
    """The counts of one step, after those steps that load the kernels and fill the ring."""
    if run is None:
        job.train(3)
        mock.reset()
        job.train()
        return mock.counters
    with job.attach(run, **options) as hook:
        job.train(3)
        hook.flush()
        mock.reset()
        job.train()
        hook.step()
        hook.flush()
        return mock.counters


def assert_no_waits(counts):
    assert (counts.host_waits, counts.driver_waits, counts.driver_allocations) == (0, 0, 0)
    assert (counts.other_thread_calls, counts.illegal_calls) == (0, 0)


class LanguageModel(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.embed, self.body = nn.Embedding(50, 33), deep_network(2)
        self.head = nn.Linear(5, words)
        self.criterion = nn.CrossEntropyLoss()

    def forward(self, tokens):
        logits = self.head(self.body(self.embed(tokens)))
        return {"loss": self.criterion(logits.flatten(0, 1), tokens.view(-1)), "logits": logits}


def language_job(device, words, batch):
    job = Training(LanguageModel(words), device, x=torch.randint(50, (batch, 16)))
    job.loss = lambda: job.model(job.x)["loss"]
    return job


@pytest.mark.parametrize("depth", [2, 30])
def test_an_ordinary_step_reads_only_the_ends_and_the_gradients(mock, run, depth):
    job = Training(deep_network(depth), mock.device)
    plain = counted(mock, Training(copy.deepcopy(job.model), mock.device))
    counts = counted(mock, job, run)
    # The input, the output, the tensors to read if that is bad, its gradient, and all gradients.
    assert counts.launches == 5
    assert counts.kernel_bytes == bytes_of(job.x, *job.model.parameters()) + 2 * OUTPUT_BYTES
    assert (counts.ops, counts.bytes_read) == (plain.ops, plain.bytes_read)
    assert counts.largest_allocation == plain.largest_allocation
    assert_no_waits(counts)


def test_large_logits_are_not_read_if_the_model_gives_a_loss(mock, run):
    job = language_job(mock.device, words=4200, batch=64)
    counts = counted(mock, job, run)
    assert counts.launches == 3
    assert counts.kernel_bytes == bytes_of(*job.model.parameters()) + 4
    assert_no_waits(counts)


def test_the_parameters_are_read_only_when_the_output_is_bad(mock, run):
    job = Training(deep_network(4), mock.device)
    with job.attach(run, on_nonfinite=lambda _finding: None):
        job.train(3)  # The defaults do not save step 3.
        mock.reset()
        job.loss()
        healthy = mock.counters
        job.x.fill_(NAN)
        with mock.never_waiting():
            mock.reset()
            job.loss()
            broken = mock.counters
    assert healthy.kernel_bytes == job.x.nbytes + OUTPUT_BYTES
    assert broken.launches == healthy.launches
    held = 4 * job.x.nbytes  # Autograd keeps the output of each Tanh.
    assert broken.kernel_bytes == healthy.kernel_bytes + held + bytes_of(*job.model.parameters())


def test_a_long_run_allocates_nothing_more(mock, run):
    job = Training(deep_network(30), mock.device)
    with job.attach(run) as hook:
        job.train(70)
        hook.flush()  # The early saved steps hold pinned memory until they are written.
        mock.reset()
        memory = mock.memory_in_use
        job.train(60)
        assert mock.memory_in_use == memory
        assert_no_waits(mock.counters)


@pytest.mark.parametrize("depth", [2, 12])
def test_a_saved_step_takes_one_launch_for_each_activation(mock, run, depth):
    job = Training(deep_network(depth), mock.device)
    plain = counted(mock, Training(copy.deepcopy(job.model), mock.device))
    options = {"save_config": EVERY_STEP, "reduction_config": TEN_ONLY, "watch": False}
    counts = counted(mock, job, run, **options)
    outputs = 2 * depth + 2  # The last layer's output is saved as the model's too.
    # Each has a gradient. The weights, the biases and the parameters' gradients take one each.
    assert counts.launches == 2 * outputs + 3
    activations = 2 * depth * job.x.nbytes + 2 * OUTPUT_BYTES
    assert counts.kernel_bytes == 2 * (activations + bytes_of(*job.model.parameters()))
    assert counts.ops == plain.ops
    assert_no_waits(counts)


def test_histograms_of_the_parameters_share_their_launches_too(mock, tmp_path):
    options = {"save_config": EVERY_STEP, "include_collections": ["weights", "gradients"]}
    shallow, deep = (
        counted(mock, Training(deep_network(depth), mock.device), tmp_path / str(depth), **options)
        for depth in (2, 12)
    )
    assert deep.launches == shallow.launches
    assert_no_waits(deep)


def test_the_full_watch_reads_the_logits_once_and_the_gradients_in_one_launch(mock, run):
    job = language_job(mock.device, words=50, batch=4)
    with job.attach(run, watch="full"):
        job.train(3)
        job.optimizer.zero_grad()
        mock.reset()
        loss = job.loss()
        forward = mock.counters
        mock.reset()
        loss.backward()
        backward = mock.counters
    widths = [33] * 5 + [5, 50]  # Of the outputs that are distinct tensors.
    row_bytes, parameter_bytes = 4 * job.x.numel(), bytes_of(*job.model.parameters())
    assert forward.launches == len(widths) + 1
    assert forward.kernel_bytes == row_bytes * sum(widths) + parameter_bytes
    # The view has a gradient of its own, which tells whether the loss module made a NaN.
    assert backward.launches == len(widths) + 2
    assert backward.kernel_bytes == row_bytes * (sum(widths) + 50) + parameter_bytes
    assert_no_waits(backward)


def test_without_the_watch_an_ordinary_step_asks_for_nothing(mock, run):
    job = Training(deep_network(2), mock.device)
    plain = counted(mock, Training(copy.deepcopy(job.model), mock.device))
    assert counted(mock, job, run, watch=False) == plain
    assert tt.create_trial(run).tensor("0.weight").steps() == [0, 1, 2]
