"""Faults whose cause is easy to mistake. A finding must claim only what the watch has seen."""

import pytest
import torch
from faults import NAN, Apply, nan_in_backward
from support import mlp, train
from torch import nn

import tensortap as tt

WATCHES = ["light", "full"]


def finding_of(model, run, loop, **options):
    findings = []
    with tt.attach(model, run, on_nonfinite=findings.append, **options) as hook:
        loop(hook)
    (finding,) = findings
    assert finding == tt.create_trial(run).first_nonfinite()
    return finding


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention = nn.Linear(4, 8), nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 1)

    def forward(self, x, padding):
        x = self.embed(x)
        return self.head(self.norm(self.attention(x, x, x, key_padding_mask=padding)[0])[~padding])


@pytest.mark.parametrize("watch", WATCHES)
@pytest.mark.parametrize("bad_step", [0, 5])
def test_a_forward_nan_that_the_loss_leaves_out(run, bad_step, watch):
    model = Padded()

    def loop(_hook):
        for step in range(bad_step + 1):
            padding = torch.zeros(3, 5, dtype=torch.bool)
            padding[2] = step == bad_step
            loss = model(torch.randn(3, 5, 4), padding).sum()
            loss.backward()
            assert loss.isfinite()

    finding = finding_of(model, run, loop, watch=watch)
    assert finding.step == bad_step
    if watch == "full":
        assert (finding.phase, finding.layer) == ("forward", "attention")
    else:
        assert "a NaN of the forward pass that the loss left out" in finding.message


@pytest.mark.parametrize("watch", WATCHES)
def test_a_gradient_penalty_is_not_blamed_on_a_layer(run, watch):
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.ReLU(), nn.Linear(8, 1))

    def loop(_hook):
        for step in range(4):
            x = torch.randn(4, 4)
            x[0] *= step < 3  # No unit is active for this row, so its slope is zero.
            score = model(x.requires_grad_())
            (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
            (score.mean() + (slope.square().sum(1).sqrt() - 1).square().mean()).backward()

    finding = finding_of(model, run, loop, watch=watch)
    assert (finding.step, finding.phase, finding.layer) == (3, None, None)
    assert "second backward pass" in finding.message


@pytest.mark.filterwarnings("ignore:tensortap.*not all that was selected")
@pytest.mark.parametrize("fault", ["parameter", "code", "data"])
def test_the_data_is_not_blamed_for_code_that_was_not_seen(run, fault):
    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 1)])
    if fault == "parameter":
        model[0].weight.data[0] = NAN

    def loop(hook):
        x = torch.full((3, 4), NAN if fault == "data" else 1.0)
        x = model[0](x) if fault == "data" else model[0].forward(x)
        hook.save_scalar("loss", model[1](x * NAN if fault == "code" else x).sum())

    finding = finding_of(model, run, loop)
    expected = {"parameter": ("parameter", "0"), "code": (None, None), "data": ("input", "0")}
    assert (finding.phase, finding.layer) == expected[fault]
    assert "Check the data" not in finding.message
    assert ("did not see" in finding.message) == (fault != "parameter")


@pytest.mark.parametrize("watch", WATCHES)
def test_running_statistics_that_an_overflow_has_spoiled_are_named(run, watch):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    finding = finding_of(
        model, run, lambda _: model(torch.full((3, 4), torch.inf)).sum().backward(), watch=watch
    )
    assert finding.phase == "input"
    assert "'1.running_mean', '1.running_var'" in finding.message.replace(" and", ",")


@pytest.mark.parametrize("watch", WATCHES)
@pytest.mark.parametrize("training", [False, True])
def test_a_buffer_that_holds_nan_is_the_cause(run, watch, training):
    model = nn.Sequential(nn.Linear(4, 4), Apply(), nn.Linear(4, 1)).train(training)
    model[1].register_buffer("table", torch.full((4,), NAN))
    model[1].function = lambda x: x * model[1].table
    finding = finding_of(model, run, lambda _: train(model, 1), watch=watch)
    assert (finding.phase, finding.tensor) == ("parameter", "1.table")


@pytest.mark.parametrize("watch", WATCHES)
def test_a_scaler_that_skips_every_update_raises_the_alarm(run, watch):
    model, scaler = (
        nn.Sequential(nn.Linear(4, 4), Apply(), nn.Linear(4, 1)),
        torch.amp.GradScaler("cpu"),
    )
    model[1].function = nan_in_backward
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loop(_hook):
        for _ in range(30):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(3, 4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    finding = finding_of(model, run, loop, optimizer=optimizer, scaler=scaler, watch=watch)
    assert (finding.phase, finding.layer) == ("backward", "1" if watch == "full" else "Sequential")
    assert f"in {finding.step + 1} steps in a row" in finding.message


def test_a_scaler_that_starts_far_too_high_raises_no_alarm(run):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**60)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tt.attach(model, run, optimizer=optimizer, scaler=scaler, on_nonfinite="raise"):
        for _ in range(60):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(3, 4)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert 2.0**10 < scaler.get_scale() < 2.0**20


@pytest.mark.filterwarnings("ignore:tensortap.*the watch follows only the first")
@pytest.mark.parametrize("watch", WATCHES)
@pytest.mark.parametrize("fault", ["output", "loss", "gradient"])
def test_a_step_of_very_many_calls_still_raises_the_alarm(run, watch, fault):
    model = nn.Sequential(nn.Linear(1, 1), nn.Softsign())

    def forward(x):
        with torch.no_grad():
            for _ in range(101_000):
                model[1](x)
        return model[0](x) * (NAN if fault == "output" else 1)

    def loop(hook):
        output = model(torch.ones(1))
        hook.save_scalar("loss", output * (NAN if fault == "loss" else 1))
        (output * (NAN if fault == "gradient" else 1)).backward()

    model.forward = forward
    finding = finding_of(model, run, loop, watch=watch, include_collections=[])
    assert finding.step == 0
    if watch == "full":
        assert finding.layer is None
        assert "does not know the layer" in finding.message


def test_the_kept_steps_hold_the_accumulated_gradient(run):
    model, norms = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loop(_hook):
        for _ in range(4):
            optimizer.zero_grad()
            for _ in range(3):
                model(torch.randn(3, 4)).square().mean().backward()
            norms.append(model[0].weight.grad.norm().item())
            optimizer.step()
        model[2].bias.data[0] = NAN
        train(model, 1)

    finding_of(model, run, loop, optimizer=optimizer)
    kept = tt.create_trial(run).tensor("gradient/0.weight")
    assert [kept.reduction_value(step, "l2") for step in range(4)] == pytest.approx(norms)
