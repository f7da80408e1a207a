"""Checks a run in parts, as `check --follow` does and as `check` does with a large run."""

import fcntl
import struct

import numpy as np
import pytest
import torch
from support import EVERY_STEP
from torch import nn

import tensortap as tt
from tensortap._query import table
from tensortap.rules._check import Checker, default_rules


def summary(findings):
    return sorted((f.rule, f.tensor or "", f.step) for f in findings)


def train_with_faults(run, seed, after_step=lambda: None):
    """Each seed plants other faults, at other steps."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    layers = [nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    faults = [
        lambda: nn.init.constant_(model[2].bias, -100),
        lambda: nn.init.constant_(model[2].bias, 0.1),
        lambda: model[0].weight.data.mul_(300),
        lambda: model[4].weight.data.mul_(1e-9),
        lambda: optimizer.param_groups[0].update(lr=random.choice([0, 0.01, 1e4])),
    ]
    plan = {int(random.integers(40)): faults[i] for i in random.choice(len(faults), 2)}
    options = {"save_config": EVERY_STEP, "save_all": True, "watch": False}
    with tt.attach(model, run, optimizer=optimizer, **options) as hook:
        for step in range(60):
            plan.get(step, lambda: None)()
            optimizer.zero_grad()
            loss = (model(torch.randn(16, 4)) - 1).square().mean()
            loss.backward()
            optimizer.step()
            hook.save_scalar("loss", loss)
            hook.step()
            hook.flush()
            after_step()


@pytest.mark.parametrize("seed", range(8))
def test_the_findings_do_not_depend_on_how_the_steps_are_cut(run, seed, monkeypatch):
    train_with_faults(run, seed)
    rules = [*default_rules(), tt.rules.UnchangedTensor(rtol=1e-3, regex="bias")]
    whole = Checker(tt.create_trial(run), rules).run().findings
    for values, tensors in ((1, 256), (35, 5)):
        monkeypatch.setattr(table, "VALUES_AT_ONCE", values)
        monkeypatch.setattr(table, "TENSORS_AT_ONCE", tensors)
        assert Checker(tt.create_trial(run), rules).run().findings == whole


@pytest.mark.parametrize("seed", [0, 1, 3, 5])
def test_each_pass_finds_what_a_new_check_would(run, seed):
    checkers, followed, fresh = [], {}, {}

    def check():
        checkers[:] = checkers or [Checker(tt.create_trial(run), default_rules())]
        for seen, findings in (
            (followed, checkers[0].run().findings),
            (fresh, tt.create_trial(run).check()),
        ):
            for finding in findings:
                seen.setdefault((finding.rule, finding.tensor), finding)
        assert followed == fresh

    train_with_faults(run, seed, check)
    assert followed


def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


def test_a_pass_reads_only_what_is_new(run):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(30)))
    config = tt.ReductionConfig(
        ["mean", "std", "l1", "l2", "max", "abs_max", "zeros", "isnan", "isinf"]
    )
    with tt.attach(model, run, save_config=EVERY_STEP, reduction_config=config) as hook:

        def train(steps):
            for _ in range(steps):
                loss = model(torch.randn(3, 4)).sum()
                loss.backward()
                hook.save_scalar("loss", loss)
                hook.step()
            hook.flush()

        train(400)
        checker = Checker(tt.create_trial(run), default_rules())
        checker.run()
        size = (run / "worker_0.000000.tensortap").stat().st_size
        train(2)
        before = bytes_read()
        checker.run()
        assert bytes_read() - before < size / 20


def test_steps_that_a_resume_hides_are_forgotten(run):
    def record(values, **options):
        with tt.Hook(run, **options) as hook:
            for value in values:
                hook.save_tensor("x", np.full(2, value))
                hook.step()

    record([1, 1, 1, 1, 0, 0])
    checker = Checker(tt.create_trial(run), [tt.rules.AllZero()])
    assert checker.run().findings == []
    record([1, 0], resume_from_step=4)  # With the hidden steps, there would be three zeros.
    assert checker.run().findings == []
    record([0, 0], resume_from_step=6)
    assert summary(checker.run().findings) == [("all_zero", "x", 5)]


def test_a_late_block_amends_steps_that_were_checked(run):
    """The watch writes the steps before its alarm, which a pass has gone by."""
    model = nn.Sequential(nn.Identity())
    rules = [tt.rules.ExplodingTensor(regex="^0_0/output")]
    config = tt.SaveConfig(save_steps=[0, 7])
    with tt.attach(model, run, save_config=config, on_nonfinite=lambda _: None) as hook:
        for step, size in enumerate([1, 1, 1, 1, 1, 1e9, 1, 1, np.nan]):
            hook.save_scalar("loss", model(torch.full((2,), float(size))).sum())
            hook.step()
            if step == 7:
                hook.flush()
                checker = Checker(tt.create_trial(run), rules)
                assert checker.run().findings == []
    assert summary(checker.run().findings) == [("exploding_tensor", "0_0/output_0", 5)]


def test_an_inf_that_looked_like_a_mask_is_judged_again(run):
    with tt.Hook(run, watch=False) as hook:
        for step, first in enumerate([-np.inf, -np.inf, 1]):
            hook.save_tensor("x", np.array([first, 2]))
            hook.step()
            if step == 1:
                hook.flush()
                checker = Checker(tt.create_trial(run), [tt.rules.Nonfinite(regex="x")])
                assert checker.run().findings == []
    assert summary(checker.run().findings) == [("nonfinite", "x", 0)]


def test_a_follower_waits_at_bytes_that_are_still_zero(run, tmp_path):
    """A shared file system may show another host a later page before an earlier one."""
    with tt.Hook(run) as hook:
        for step in range(100):
            hook.save_scalar("x", step)
            hook.step()
            hook.flush()
    data = (run / "worker_0.000000.tensortap").read_bytes()
    (live := tmp_path / "live").mkdir()
    segment = live / "worker_0.000000.tensortap"
    with (live / "worker_0.tensortap-lock").open("w") as lock:
        fcntl.fcntl(lock, fcntl.F_OFD_SETLK, struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 0, 0))
        segment.write_bytes(data[:4096])
        trial = tt.create_trial(live)
        for hole in (range(8192, 12288), range(10000, 10040)):
            segment.write_bytes(data[: hole.start] + bytes(len(hole)) + data[hole.stop :])
            steps = trial.steps()
            assert 20 < len(steps) < 60
            assert trial.table()["value"].tolist() == [list(range(len(steps)))]
        segment.write_bytes(data)
        assert trial.table()["value"].tolist() == [list(range(100))]
