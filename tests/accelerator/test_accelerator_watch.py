"""Values and findings on a device where only ATen's ops can read a tensor."""

import numpy as np
import pytest
import torch
from device_jobs import DeviceHooks, Training, are_finite, doubles, network, resident_job
from faults import FAULTS, FAULTY_STEP, find, light_finding
from support import EVERY_STEP

import tensortap as tt

# The layers' outputs are not read, so the light watch knows less than it does with the kernels.
FINDINGS = {
    "a bad batch": ("input", "Sequential", True),
    "a bad parameter": ("forward", "Sequential", False),
    "a layer's forward": ("forward", "Sequential", False),
    "a parent's own code": ("forward", "Sequential", False),
    "the loss": (None, "Sequential", False),
    "a layer's backward": ("backward", "1", False),
    "the backward of a parent's own code": ("backward", "1", False),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_saved_values_are_right_and_the_training_thread_never_waits(fake, run, dtype):
    job = Training(network(), fake.device, dtype)
    plain = DeviceHooks(job.model)
    with job.attach(run, save_config=EVERY_STEP), fake.never_waiting():
        job.train(2)
    plain.assert_recorded(run, 1)


@pytest.mark.parametrize("lag", [0, 0.02])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found_and_no_place_is_guessed(fake, run, fault, lag):
    fake.lag(lag)
    finding = find(run, FAULTS[fault][0], device=fake.device)
    assert light_finding(finding) == FINDINGS[fault]
    assert ("did not read the parameters" in finding.message) == (finding.phase == "forward")


@pytest.mark.parametrize("fault", FAULTS)
def test_with_a_batch_too_large_to_read_the_model_is_not_blamed_for_it(fake, run, fault):
    def prepare(job, _hook):
        job.batch = lambda: torch.randn(512, 4).to(fake.device)

    def plant(job):
        FAULTS[fault][0](job)
        if fault == "a bad batch":
            job.batch = lambda: torch.full((512, 4), torch.nan).to(fake.device)

    phase, layer, is_exact = light_finding(find(run, plant, prepare, device=fake.device))
    assert not is_exact
    assert (phase, layer) == (("backward", "1") if "backward" in fault else (None, "Sequential"))


@pytest.mark.parametrize("fault", FAULTS)
def test_the_full_watch_names_the_layer(fake, run, fault):
    plant, expected = FAULTS[fault]
    finding = find(run, plant, device=fake.device, watch="full")
    assert (finding.phase, finding.layer) == expected[:2]


def test_the_gradient_norms_of_the_last_eight_steps_are_written(fake, run):
    gradients = []

    def prepare(job, _hook):
        job.block.first.weight.register_hook(lambda gradient: gradients.append(doubles(gradient)))

    find(run, FAULTS["a layer's forward"][0], prepare, device=fake.device)
    recorded = tt.create_trial(run).tensor("gradient/1.first.weight")
    assert recorded.steps() == [0, 1, 2, 4, *range(FAULTY_STEP - 7, FAULTY_STEP + 3)]
    for step in range(FAULTY_STEP - 7, FAULTY_STEP):
        norm = np.linalg.norm(gradients[step])
        assert recorded.reduction_value(step, "l2") == pytest.approx(norm, rel=1e-5)
        assert recorded.reduction_value(step, "abs_max") == np.abs(gradients[step]).max()
    with pytest.raises(LookupError):  # It was not computed, so it is not made up.
        recorded.reduction_value(FAULTY_STEP - 1, "mean")


@pytest.mark.parametrize("is_registered", [True, False], ids=["registered", "unregistered"])
@pytest.mark.parametrize("fault", ["a bad batch", "a layer's backward"])
def test_raise_leaves_the_weights_finite(fake, run, fault, is_registered):
    job = resident_job(fake.device)
    fake.lag(0.02)
    optimizer = job.optimizer if is_registered else None
    with tt.attach(job.model, run, optimizer=optimizer, on_nonfinite="raise"):
        job.train(2)
        FAULTS[fault][0](job)
        with pytest.raises(tt.NonFiniteError, match="train step 2"):
            job.train(1)
    assert are_finite(job.model)


def test_raise_names_a_bad_parameter(fake, run):
    job = resident_job(fake.device)
    fake.lag(0.02)
    with tt.attach(job.model, run, optimizer=job.optimizer, on_nonfinite="raise"):
        job.train(2)
        FAULTS["a bad parameter"][0](job)
        with pytest.raises(tt.NonFiniteError) as error:
            job.train(1)
    finding = error.value.finding
    assert (finding.step, finding.phase, finding.tensor) == (2, "parameter", "1.last.weight")
