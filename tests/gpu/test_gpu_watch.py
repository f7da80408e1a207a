"""Both watches find on a GPU what they find on the CPU, however late its results come."""

import contextlib

import pytest
import torch
from device_jobs import Training, are_finite, doubles, network, resident_job
from faults import FAULTS, FAULTY_STEP, LIGHT_FINDINGS, NAN, find, light_finding
from support import EVERY_STEP, assert_statistics
from torch import nn

import tensortap as tt


@pytest.mark.parametrize("fault", FAULTS)
def test_the_default_is_the_light_watch(gpu, run, fault):
    finding = find(run, FAULTS[fault][0], device=gpu.device)
    assert light_finding(finding) == LIGHT_FINDINGS[fault]
    assert tt.create_trial(run).has_tensor(finding.tensor)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_full_watch_names_the_layer(gpu, run, fault):
    plant, expected = FAULTS[fault]
    finding = find(run, plant, device=gpu.device, watch="full")
    assert (finding.phase, finding.layer) == expected[:2]
    assert expected[2] in (None, finding.tensor)
    assert "light watch" not in finding.message


@pytest.mark.parametrize("watch", ["light", "full"])
@pytest.mark.parametrize("fault", FAULTS)
def test_on_saved_steps_a_fault_is_found_too(gpu, run, fault, watch):
    plant, expected = FAULTS[fault]
    finding = find(run, plant, device=gpu.device, watch=watch, save_config=EVERY_STEP)
    assert finding.phase == expected[0]
    assert finding.layer in (expected[1], LIGHT_FINDINGS[fault][1] if watch == "light" else "")


@pytest.mark.parametrize("watch", ["light", "full"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_late_alarm_has_the_right_step_and_the_eight_steps_up_to_it(gpu, run, fault, watch):
    job, findings, gradients = resident_job(gpu.device), [], []
    bad_batch = torch.full_like(job.x, NAN)
    job.block.first.weight.register_hook(lambda gradient: gradients.append(gradient.clone()))
    options = {"optimizer": job.optimizer, "on_nonfinite": findings.append, "watch": watch}
    with tt.attach(job.model, run, **options):
        job.train(FAULTY_STEP - 2)
        with gpu.never_waiting():
            job.train(2)
            if fault == "a bad batch":
                job.x = bad_batch
            else:
                FAULTS[fault][0](job)
            job.train(10)
            assert gpu.is_real or not findings
        gpu.synchronize()
        job.train(1)
        (finding,) = findings

    assert finding.step == FAULTY_STEP
    if watch == "light":
        assert light_finding(finding) == LIGHT_FINDINGS[fault]
    else:
        assert (finding.phase, finding.layer) == FAULTS[fault][1][:2]
    trial = tt.create_trial(run)
    assert trial.first_nonfinite() == finding
    recorded, kept = (
        trial.tensor("gradient/1.first.weight"),
        range(FAULTY_STEP - 7, FAULTY_STEP + 1),
    )
    assert recorded.steps() == [
        0,
        1,
        2,
        4,
        *kept,
        *range(kept.stop, kept.stop + 4),
        FAULTY_STEP + 10,
    ]
    for step in kept:
        assert_statistics(recorded.reduction_values(step), doubles(gradients[step]))


def test_a_fault_in_the_last_step_is_reported_by_close(gpu, run):
    job = resident_job(gpu.device)
    hook = tt.attach(job.model, run, optimizer=job.optimizer, on_nonfinite=(found := []).append)
    job.train(2)
    gpu.lag(0.1)
    job.x.fill_(NAN)
    job.train(1)
    hook.close()
    assert [(one.step, one.phase) for one in found] == [(2, "input")]


@pytest.mark.parametrize("steps_on_cpu", [0, 2])
def test_a_model_that_moves_to_the_gpu_after_attach(gpu, run, steps_on_cpu):
    job, findings = resident_job("cpu"), []
    with tt.attach(job.model, run, optimizer=job.optimizer, on_nonfinite=findings.append):
        job.train(steps_on_cpu)
        job.model.to(gpu.device)
        job.x = job.x.to(gpu.device)
        job.train(3)
        FAULTS["a bad parameter"][0](job)
        job.train(2)
    (finding,) = findings
    assert finding.step == steps_on_cpu + 3
    assert light_finding(finding) == LIGHT_FINDINGS["a bad parameter"]


def test_a_model_with_its_first_layers_on_the_cpu(gpu, run):
    job, findings = resident_job("cpu"), []
    job.model[1:].to(gpu.device)
    job.model[0].register_forward_hook(lambda _module, _inputs, output: output.to(gpu.device))
    with tt.attach(job.model, run, optimizer=job.optimizer, on_nonfinite=findings.append):
        job.train(2)
        FAULTS["a layer's forward"][0](job)
        job.train(2)
    assert [(one.step, one.phase, one.layer) for one in findings] == [(2, "forward", "1.middle")]


def test_a_fault_in_evaluation(gpu, run):
    job, findings = resident_job(gpu.device), []
    with tt.attach(job.model, run, optimizer=job.optimizer, on_nonfinite=findings.append):
        job.train(2)
        job.model.eval()
        with torch.inference_mode():
            job.model(job.x)
            FAULTS["a bad parameter"][0](job)
            job.model(job.x)
    assert [(one.mode, one.step, one.tensor) for one in findings] == [
        (tt.modes.EVAL, 1, "1.last.weight")
    ]


def test_a_saved_loss_is_watched(gpu, run):
    def prepare(job, hook):
        job.after_loss = lambda loss: hook.save_scalar("train/loss", loss)

    def plant(job):
        job.loss = lambda output: output.sum() + torch.inf

    finding = find(run, plant, prepare, device=gpu.device)
    assert (finding.phase, finding.tensor) == ("loss", "train/loss")


@pytest.mark.filterwarnings("ignore:An output with")  # The mock resizes the output of mse_loss.
@pytest.mark.parametrize(("target", "phase"), [(1e30, "loss"), (NAN, "input")])
def test_a_loss_module_and_its_target_are_watched(gpu, run, target, phase):
    targets, criterion = torch.zeros(8, 1, device=gpu.device), nn.MSELoss()

    def prepare(job, hook):
        hook.register_loss(criterion)
        job.loss = lambda output: criterion(output, targets)

    finding = find(run, lambda _job: targets.fill_(target), prepare, device=gpu.device)
    assert (finding.phase, finding.layer) == (phase, "MSELoss")


@pytest.mark.parametrize("watch", ["light", "full"])
@pytest.mark.parametrize("is_registered", [True, False], ids=["registered", "unregistered"])
@pytest.mark.parametrize("has_closure", [False, True], ids=["plain", "closure"])
@pytest.mark.parametrize("fault", ["a bad batch", "a layer's backward"])
def test_raise_leaves_the_weights_finite(gpu, run, fault, has_closure, is_registered, watch):
    job = resident_job(gpu.device)

    def closure():
        job.optimizer.zero_grad()
        loss = job.loss(job.model(job.batch()))
        gpu.lag(0.02)
        loss.backward()
        return loss

    def step():
        if not has_closure:
            closure()
        job.optimizer.step(closure if has_closure else None)

    optimizer = job.optimizer if is_registered else None
    with tt.attach(job.model, run, optimizer=optimizer, on_nonfinite="raise", watch=watch):
        step()
        step()
        FAULTS[fault][0](job)
        with pytest.raises(tt.NonFiniteError, match="train step 2"):
            step()
        assert tt.create_trial(run).first_nonfinite().step == 2
    assert are_finite(job.model)


@pytest.mark.parametrize("watch", ["light", "full"])
def test_otherwise_no_step_waits_for_the_device(gpu, run, watch):
    job, config = Training(network(), gpu.device), tt.SaveConfig(save_interval=5)
    with job.attach(run, save_config=config, save_all=True, watch=watch) as hook:
        for steps, waiting in [(2, contextlib.nullcontext()), (20, gpu.never_waiting())]:
            with waiting:
                for _ in range(steps):
                    hook.save_scalar("loss", job.train())
    trial = tt.create_trial(run)
    assert trial.tensor("loss").steps() == list(range(22))
    assert trial.tensor("gradient/0.weight").steps() == [0, 5, 10, 15, 20]
