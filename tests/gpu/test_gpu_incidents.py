"""Vitals, spikes, skipping and snapshots, on a device whose results come late."""

import numpy as np
import pytest
import torch
from device_jobs import Training, doubles

import tensortap as tt

pytestmark = pytest.mark.filterwarnings("ignore:tensortap. spike at")
WATCHES = pytest.mark.parametrize("watch", ["light", "full"])


class Spiky(Training):
    """Its batch at step 30 has a huge sample."""

    def __init__(self, gpu):
        super().__init__(
            torch.nn.Sequential(torch.nn.Linear(33, 33), torch.nn.Linear(33, 5)), gpu.device
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-4, momentum=0.9)
        self.good, bad = self.x, self.x.cpu()
        bad[4] *= 50
        self.bad, self.gpu, self.gradients = bad.to(gpu.device), gpu, []

    def run(self, hook, steps):
        for step in steps:
            self.x = self.bad if step == 30 else self.good
            self.gpu.lag(0.002)
            hook.save_scalar("loss", self.train())
            self.gradients.append([one.grad.clone() for one in self.model.parameters()])

    def norm(self, step):
        return np.sqrt(sum(np.square(doubles(one)).sum() for one in self.gradients[step]))


@WATCHES
def test_vitals_and_spikes_need_no_wait(gpu, run, watch):
    job, calls = Spiky(gpu), []
    with job.attach(
        run, watch=watch, log=lambda metrics, step: calls.append((step, metrics))
    ) as hook:
        job.run(hook, range(3))
        with gpu.never_waiting():
            job.run(hook, range(3, 40))
            hook.step()
        assert hook.flush()
        norms = tt.create_trial(run).tensor("vitals/grad_norm").values()
    assert norms == pytest.approx({step: job.norm(step) for step in range(40)}, rel=1e-5)
    (spike,) = tt.create_trial(run).incidents()
    assert (spike.step, spike.phase) == (30, "input")
    assert "It looks like one bad batch" in spike.message
    assert set(range(23, 35)) <= set(tt.create_trial(run).tensor("gradient/0.weight").steps())

    steps = [step for step, _ in calls]
    assert steps == sorted(set(steps))
    assert [one["incidents/spike"] for _, one in calls if "incidents/spike" in one] == [30]
    for step, metrics in calls:
        of_step = int(metrics.get("vitals/step", step))
        if "vitals/grad_norm" in metrics:
            assert metrics["vitals/grad_norm"] == pytest.approx(job.norm(of_step), rel=1e-5)


@WATCHES
def test_skip_and_the_snapshot_come_before_the_update(gpu, run, watch):
    job = Spiky(gpu)
    with job.attach(run, watch=watch, on_spike="skip", snapshot=True) as hook:
        job.run(hook, range(30))
        before = doubles(job.model[0].weight)
        job.run(hook, [30])
        np.testing.assert_array_equal(doubles(job.model[0].weight), before)
    np.testing.assert_array_equal(
        tt.create_trial(run).tensor("snapshot/state/0.weight").value(30), before
    )
    result = tt.replay(job.model.cpu(), run)
    assert (result.reproduced, result.samples) == (True, [4])
