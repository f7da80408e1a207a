"""torch.compile on a GPU, also with CUDA graphs of its own."""

import copy

import torch
from device_jobs import Training, deep_network
from faults import NAN

import tensortap as tt


def test_the_watch_goes_on_in_a_compiled_model(gpu, run):
    job, findings = Training(deep_network(2), gpu.device), []
    bias = job.model[2].bias
    job.model = torch.compile(job.model, backend="aot_eager")
    try:
        with job.attach(run, on_nonfinite=findings.append):
            job.train(4)
            with gpu.never_waiting():
                job.train()
                bias.data.fill_(NAN)
                job.train(2)
    finally:
        torch.compiler.reset()
    assert [(one.step, one.phase, one.tensor) for one in findings] == [(5, "parameter", "2.bias")]
    assert tt.create_trial(run).tensor("0_0/output_0").steps() == [0, 1, 2, 4]


def test_reduce_overhead_keeps_its_graphs_whole_and_the_watch_goes_on(cuda, run, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay

    def counted_replay(graph):
        replays.append(id(graph))
        replay(graph)

    def replays_in_a_step(job):
        job.train(5)  # Torch warms up, captures, and only then replays.
        replays.clear()
        with cuda.never_waiting():
            job.train()
        return len(replays)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted_replay)
    job, findings = Training(deep_network(2), cuda.device), []
    twin = Training(copy.deepcopy(job.model), cuda.device)
    try:
        twin.model = torch.compile(twin.model, mode="reduce-overhead")
        unrecorded = replays_in_a_step(twin)
        assert unrecorded > 0
        del twin
        torch.compiler.reset()  # The recorded model must not reuse those graphs.
        job.model = torch.compile(job.model, mode="reduce-overhead")
        with job.attach(run, on_nonfinite=findings.append):
            assert replays_in_a_step(job) == unrecorded
            job.x.fill_(NAN)
            job.train(2)
    finally:
        cuda.synchronize()
        torch.compiler.reset()
    assert [(one.step, one.phase) for one in findings] == [(6, "input")]
    assert 0 in tt.create_trial(run).tensor("0_0/output_0").steps()
