"""A GPU that fails, hangs or runs out of memory, and kernels that cannot be compiled."""

import os
import sys
import warnings

import pytest
import torch
from device_jobs import TEN_ONLY, DeviceHooks, Training, doubles, network, resident_job
from faults import NAN
from support import EVERY_STEP, assert_statistics, run_python
from torch import nn

import tensortap as tt
from tensortap import _capture

GOOD_STEPS = 5


@pytest.fixture
def fresh(mock):
    """A device of which tensortap remembers nothing, and which no later test will use."""
    mock.use_next_device()
    yield mock
    mock.use_next_device()


@pytest.fixture
def _impatient():
    _capture.set_patience_for_tests(300)
    yield
    _capture.set_patience_for_tests(None)


def assert_good_steps_are_kept(run, gradients):
    recorded = tt.create_trial(run).tensor("gradient/0.weight")
    assert recorded.steps() == list(range(GOOD_STEPS))
    for step, gradient in enumerate(gradients):
        assert_statistics(recorded.reduction_values(step), gradient)


def train_good_steps(job):
    gradients = []
    for _ in range(GOOD_STEPS):
        job.train()
        gradients.append(doubles(job.model[0].weight.grad))
    return gradients


def test_a_job_that_dies_of_a_device_side_assert_keeps_its_steps(gpu, run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    code = """
        import sys, devices, device_jobs, torch, tensortap as tt
        gpu = devices.open_gpu()
        job = device_jobs.Training(device_jobs.network(), gpu.device)
        job.attach(sys.argv[1], save_config=tt.SaveConfig(save_interval=1))
        gradients = []
        for _ in range(int(sys.argv[2])):
            job.train()
            gradients.append(job.model[0].weight.grad.cpu())
        torch.save(gradients, sys.argv[3])
        gpu.fail()
        job.train()
        gpu.synchronize()
    """
    job = run_python(code, run, GOOD_STEPS, run.parent / "gradients")
    assert job.returncode != 0
    ours = [line for line in job.stderr.splitlines() if "TensortapWarning: " in line]
    assert len(ours) == 1, job.stderr
    assert "has failed" in ours[0]
    assert "device-side assert" in ours[0]
    assert_good_steps_are_kept(run, torch.load(run.parent / "gradients"))


@pytest.mark.parametrize("action", ["warn", "raise"])
def test_steps_that_arrive_after_the_error_is_known_are_kept(fresh, run, action):
    job = Training(network(), fresh.device)
    hook = job.attach(run, save_config=EVERY_STEP, on_nonfinite=action)
    plain = DeviceHooks(job.model)
    fresh.lag(0.05)
    job.train(GOOD_STEPS)
    fresh.fail()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(torch.AcceleratorError):
            job.train()
        with pytest.raises(tt.TensortapError, match=r"has failed .*device-side assert"):
            hook.close()
    assert ["has failed" in str(one.message) for one in caught] == [True]
    fresh.restore()
    assert tt.create_trial(run).steps() == list(range(GOOD_STEPS))
    plain.assert_recorded(run, GOOD_STEPS - 1)


def test_a_nan_that_led_to_the_assert_is_still_reported(fresh, run):
    job, findings = resident_job(fresh.device), []
    hook = tt.attach(job.model, run, optimizer=job.optimizer, on_nonfinite=findings.append)
    job.train(2)
    fresh.lag(0.2)
    job.x.fill_(NAN)
    job.train(1)
    fresh.fail()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tt.TensortapWarning)
        with pytest.raises(torch.AcceleratorError), hook:
            job.train(1)
    assert [(one.step, one.phase) for one in findings] == [(2, "input")]
    assert tt.create_trial(run).first_nonfinite() == findings[0]


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize("watch", [True, False])
def test_a_hung_device_is_named_and_the_earlier_steps_are_kept(mock, run, watch):
    job = Training(network(), mock.device)
    hook = job.attach(run, save_config=EVERY_STEP, watch=watch)
    gradients = train_good_steps(job)
    mock.hang()
    job.train(3)
    with (
        pytest.warns(tt.TensortapWarning, match=r"device \S+ has not finished .* may be hung"),
        pytest.raises(tt.TensortapError, match="may be hung") as error,
    ):
        hook.close()
    assert not isinstance(error.value, OSError)  # The disk is not at fault.
    assert_good_steps_are_kept(run, gradients)


class Strided(nn.Module):
    """Its output has gaps, so it is copied before it is read."""

    def forward(self, x):
        return x[:, ::2]


@pytest.mark.parametrize("watch", ["light", "full"])
@pytest.mark.parametrize("interval", [1, 2], ids=["saved", "unsaved"])
def test_running_out_of_memory_does_not_stop_the_recording(mock, run, watch, interval):
    model, x = nn.Sequential(Strided()), torch.randn(64, 64).to(mock.device)
    config = tt.SaveConfig(save_interval=interval)
    with tt.attach(model, run, save_config=config, watch=watch) as hook:
        model(x)
        mock.limit_memory(mock.memory_in_use)
        with pytest.warns(tt.TensortapWarning, match="no memory left"):
            model(x), hook.step()
        mock.limit_memory(None)
        model(x)
    recorded = tt.create_trial(run).tensor("0_0/output_0")
    for step in (0, 2):
        assert_statistics(recorded.reduction_values(step), doubles(x)[:, ::2])


def test_without_a_compiler_aten_gives_the_same_values(fresh, run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    fresh.break_compiler()
    job, findings = Training(network(), fresh.device), []
    plain = DeviceHooks(job.model)
    config = tt.SaveConfig(save_steps=[0, 1])
    with job.attach(
        run, save_config=config, reduction_config=TEN_ONLY, on_nonfinite=findings.append
    ):
        with pytest.warns(tt.TensortapWarning, match="kernels cannot run.*NVRTC.*ATen") as caught:
            job.train()
        with fresh.never_waiting():
            job.train()
        seen = dict(plain.seen)
        job.train(2)
        job.x.fill_(NAN)
        job.train()
    assert len(caught) == 1
    plain.seen = seen
    plain.assert_recorded(run, 1)
    assert [(one.step, one.phase) for one in findings] == [(4, "input")]
