"""The watch names the producer of the first harmful NaN or Inf."""

import pytest
import torch
from faults import FAULTS, FAULTY_STEP, GPT, INF, NAN, Apply, Job, find
from support import assert_statistics, mlp, train
from torch import nn

import tensortap as tt


@pytest.mark.parametrize(
    "options",
    [{}, {"save_all": True, "save_config": tt.SaveConfig(save_interval=1)}],
    ids=["defaults", "saving everything"],
)
@pytest.mark.parametrize("fault", FAULTS)
def test_each_phase_is_told_apart(run, fault, options):
    plant, (phase, layer, tensor) = FAULTS[fault]
    finding = find(run, plant, **options)
    assert (finding.phase, finding.layer) == (phase, layer)
    assert tensor in (None, finding.tensor)
    assert tt.create_trial(run).has_tensor(finding.tensor)


@pytest.mark.parametrize("watch", ["full", "light"])
def test_a_saved_loss_is_watched(run, watch):
    def prepare(job, hook):
        job.after_loss = lambda loss: hook.save_scalar("train/loss", loss)

    finding = find(
        run, lambda job: setattr(job, "loss", lambda out: out.sum() + INF), prepare, watch=watch
    )
    assert (finding.phase, finding.tensor) == ("loss", "train/loss")


@pytest.mark.parametrize("watch", ["full", "light"])
def test_a_saved_loss_is_watched_with_no_model(run, watch):
    findings = []
    with tt.Hook(run, watch=watch, on_nonfinite=findings.append) as hook:
        for loss in (2.0, 1.0, NAN, NAN):
            hook.save_scalar("loss", loss)
            hook.step()
    assert [(finding.step, finding.phase) for finding in findings] == [(2, "loss")]


@pytest.mark.parametrize(("target", "phase"), [(1e30, "loss"), (NAN, "input")])
@pytest.mark.parametrize("watch", ["full", "light"])
def test_a_loss_module_and_its_target_are_watched(run, target, phase, watch):
    targets, criterion = torch.zeros(8, 1), nn.MSELoss()

    def prepare(job, hook):
        hook.register_loss(criterion)
        job.loss = lambda output: criterion(output, targets)

    finding = find(run, lambda _job: targets.fill_(target), prepare, watch=watch)
    assert (finding.phase, finding.layer) == (phase, "MSELoss")


def test_the_call_of_a_reused_layer_is_named(run):
    grow = Apply()
    grow.function = lambda x: 1e15 * x
    model = nn.Sequential(nn.Linear(4, 4), grow, grow, grow, nn.Linear(4, 4), nn.Softmax(-1))
    with pytest.warns(tt.TensortapWarning, match="call 2"), tt.attach(model, run):
        train(model, 1)
    finding = tt.create_trial(run).first_nonfinite()
    assert (finding.layer, finding.call) == ("1", 2)


@pytest.mark.parametrize("faulty_step", [0, FAULTY_STEP])
def test_in_a_gpt_the_overflowing_projection_is_named_and_not_the_mask(run, faulty_step):
    model = GPT()
    optimizer = torch.optim.Adam(model.parameters())

    def fine_tune():
        for step in range(faulty_step + 2):
            if step == faulty_step:
                model.h[1].c_fc.weight.data.sign_().mul_(3e38)
            tokens = torch.randint(10, (2, 6))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens).mT, tokens).backward()
            optimizer.step()

    with pytest.warns(tt.TensortapWarning) as caught, tt.attach(model, run, optimizer=optimizer):
        fine_tune()
    (message,) = [str(warning.message) for warning in caught]
    assert message.startswith(
        f"tensortap: first non-finite value at train step {faulty_step}, "
        "in the forward pass of h.1.c_fc (call 0): "
    )
    assert " of 192 outputs are " in message
    assert ("Largest output over the last steps" in message) == (faulty_step > 0)
    assert message.endswith(f"See: tensortap report {run}")


def test_a_nan_that_the_model_replaces_is_no_alarm_and_no_suspect(run):
    def prepare(job, _hook):
        job.model[0].middle.function = lambda x: x.masked_fill(x < 0, NAN)
        job.model[0].between = torch.nan_to_num

    plant, expected = FAULTS["a layer's forward"]
    finding = find(run, plant, prepare)
    assert (finding.phase, finding.layer, finding.tensor) == expected


def test_the_last_eight_steps_are_written_at_the_alarm(run):
    outputs = []

    def prepare(job, _hook):
        job.block.first.register_forward_hook(
            lambda _m, _i, out: outputs.append(out.detach().clone())
        )

    find(run, FAULTS["a layer's forward"][0], prepare)
    trial = tt.create_trial(run)
    kept = range(FAULTY_STEP - 7, FAULTY_STEP + 3)  # The job runs two more steps.
    assert trial.tensor("gradient/1.first.weight").steps() == [0, 1, 2, 4, *kept]
    assert trial.tensor("gradient/Sequential_0/output_0").steps() == [0, 1, 2, 4, *kept]
    for step in kept:
        assert_statistics(trial.tensor("1.first_0/output_0").reduction_values(step), outputs[step])


@pytest.mark.parametrize("fault", ["a bad batch", "a layer's backward"])
def test_raise_fires_before_the_update_and_the_run_is_readable(run, fault):
    job = Job()
    with tt.attach(job.model, run, on_nonfinite="raise"):
        job.train(2)
        FAULTS[fault][0](job)
        with pytest.raises(tt.NonFiniteError, match="train step 2") as caught:
            job.train(1)
        assert tt.create_trial(run).first_nonfinite() == caught.value.finding
    assert all(parameter.isfinite().all() for parameter in job.model.parameters())


def test_with_the_watch_off_there_is_no_alarm(run):
    model = mlp()
    with tt.attach(model, run, watch=False):
        model(torch.full((4,), NAN)).sum().backward()
    assert tt.create_trial(run).first_nonfinite() is None
