"""Work on side streams is read on the stream that did it, and stays on that stream."""

import pytest
import torch
from device_jobs import TEN_ONLY, DeviceHooks, Training, network, resident_job
from faults import FAULTS, LIGHT_FINDINGS, NAN, light_finding
from support import EVERY_STEP
from torch import nn

import tensortap as tt


def current_stream():
    return torch.accelerator.current_stream()


class OnSideStream(nn.Module):
    """Runs a layer late and on a stream of its own."""

    def __init__(self, gpu, layer):
        super().__init__()
        self.gpu, self.layer, self.side = gpu, layer, torch.Stream(gpu.device)

    def forward(self, x):
        main = current_stream()
        self.side.wait_stream(main)
        with self.side:
            self.gpu.lag(0.01)
            output = self.layer(x)
        main.wait_stream(self.side)
        x.record_stream(self.side)
        output.record_stream(main)
        return output


def branched(gpu):
    side = OnSideStream(gpu, nn.Sequential(nn.Linear(9, 9), nn.Tanh()))
    return Training(nn.Sequential(nn.Linear(33, 9), side, nn.Linear(9, 5)), gpu.device)


@pytest.mark.parametrize("watch", ["light", "full"])
def test_a_whole_step_on_a_side_stream(gpu, run, watch):
    job, side = Training(network(), gpu.device), gpu.Stream()
    plain = DeviceHooks(job.model)
    with job.attach(run, save_config=EVERY_STEP, reduction_config=TEN_ONLY, watch=watch):
        job.train()
        gpu.synchronize()
        with gpu.stream(side):
            job.train()
            with gpu.never_waiting():
                job.train()
    gpu.synchronize()
    plain.assert_recorded(run, 2)


@pytest.mark.parametrize("watch", ["light", "full"])
def test_one_layer_on_a_side_stream(gpu, run, watch):
    job = branched(gpu)
    plain = DeviceHooks(job.model)
    with job.attach(run, save_config=EVERY_STEP, reduction_config=TEN_ONLY, watch=watch):
        job.train(3)
    gpu.synchronize()
    plain.assert_recorded(run, 2)


@pytest.mark.parametrize("watch", ["light", "full"])
def test_a_gradient_is_accumulated_on_the_stream_of_its_layer(gpu, run, watch):
    """A parameter's gradient node remembers the stream on which it was made."""
    job, streams = branched(gpu), []
    job.model[1].layer[0].weight.register_post_accumulate_grad_hook(
        lambda _parameter: streams.append(current_stream().stream_id)
    )
    job.train()
    with job.attach(run, save_config=tt.SaveConfig(save_interval=2), watch=watch):
        job.train(4)
    assert streams == [job.model[1].side.stream_id] * 5


def test_a_fault_is_found_when_the_job_runs_on_a_side_stream(gpu, run):
    job, findings, fault = resident_job(gpu.device), [], "a layer's forward"
    gpu.synchronize()
    with tt.attach(job.model, run, on_nonfinite=findings.append), gpu.stream(gpu.Stream()):
        job.train(3)
        FAULTS[fault][0](job)
        job.train(2)
    assert [(one.step, light_finding(one)) for one in findings] == [(3, LIGHT_FINDINGS[fault])]


# The light watch reads at the loss, on the main stream. It leaves another stream's tensors alone.
@pytest.mark.parametrize(("watch", "layer"), [("light", "Sequential"), ("full", "1.layer.1")])
def test_a_fault_within_a_layer_on_a_side_stream(gpu, run, watch, layer):
    job, findings = branched(gpu), []
    with job.attach(run, on_nonfinite=findings.append, watch=watch):
        job.train(3)  # The defaults do not save step 3.
        job.model[1].layer[1].forward = lambda x: x * NAN
        job.train(2)
    assert [(one.step, one.phase, one.layer) for one in findings] == [(3, "forward", layer)]
