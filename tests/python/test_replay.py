"""Snapshots, and replaying them down to the op, the line and the samples."""

import collections
import copy
import dataclasses
import inspect
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from incident_jobs import (
    BATCH,
    batch,
    huge_inputs,
    nan_input,
    record,
    regressor,
    train_on,
    wrong_targets,
)
from support import assert_equal
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tensortap as tt

pytestmark = pytest.mark.filterwarnings("ignore::tensortap.TensortapWarning")


def line_of(owner, text):
    lines, first = inspect.getsourcelines(owner)
    (place,) = (number for number, line in enumerate(lines) if text in line)
    return first + place


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.dropout = nn.Linear(8, 24), nn.Dropout(0.2)

    def forward(self, x, keep):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = (q @ k.mT).masked_fill(~keep[:, None], -torch.inf)
        weights = scores.softmax(-1)
        return self.dropout(weights) @ v


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.head = Attention(), nn.Linear(8, 1)

    def forward(self, x, keep):
        return self.head(self.attention(x, keep))


def padded(*empty):
    keep = torch.arange(5) < torch.randint(1, 5, (6, 1))
    keep[list(empty)] = False
    return torch.randn(6, 5, 8), keep


@pytest.mark.parametrize("watch", ["full", "light"])
@pytest.mark.parametrize("action", ["warn", "skip"])
def test_a_fully_masked_row_is_traced_to_the_softmax_and_its_samples(run, watch, action):
    train_on(Encoder(), run, [padded(), padded(), padded(1, 4)], watch=watch, on_nonfinite=action)
    result = tt.replay(Encoder(), run)
    assert (result.reproduced, result.phase, result.op) == (True, "forward", "softmax")
    assert (result.layer, result.samples, result.micro_batch) == ("attention", [1, 4], None)
    assert (result.file, result.line) == (__file__, line_of(Attention, ".softmax("))
    assert f"masked_fill at {__file__}:{line_of(Attention, 'masked_fill')}" in result.message
    assert "float32 [6, 5, 5] from" in result.message


class Distance(nn.Module):
    def __init__(self, use_reentrant=None):
        super().__init__()
        self.embed, self.use_reentrant = nn.Linear(3, 4, bias=False), use_reentrant

    def length(self, x):
        squares = x.square().sum(1)
        return squares.sqrt()

    def forward(self, x):
        harmless = torch.zeros_like(x).log().exp()  # The -Inf goes nowhere.
        x = self.embed(x + harmless)
        if self.use_reentrant is None:
            return self.length(x)
        return checkpoint(self.length, x, use_reentrant=self.use_reentrant)


def with_zero_row(row):
    x = torch.randn(7, 3)
    x[row] = 0
    return (x,)


@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_sqrt_at_zero_is_traced_to_its_forward_line(run, use_reentrant):
    model = Distance(use_reentrant)
    with pytest.raises(tt.NonFiniteError):
        train_on(
            model, run, [with_zero_row([]), with_zero_row(5)], torch.mean, on_nonfinite="raise"
        )
    result = tt.replay(model, run, step=1)
    assert (result.reproduced, result.phase, result.op) == (True, "backward", "sqrt")
    assert (result.file, result.line) == (__file__, line_of(Distance, ".sqrt()"))
    assert (result.layer, result.samples) == ("Distance", [5])
    assert "float32 [7] from 0 to" in result.message


class GuardedLog(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        roots = y.pow(0.5)
        return torch.where(y > 0, roots, 0)


def test_a_nan_that_only_the_backward_pass_spreads_is_traced(run):
    train_on(GuardedLog(3, 3), run, [(torch.randn(4, 3),)])
    result = tt.replay(GuardedLog(3, 3), run)
    assert (result.op, result.line) == ("pow", line_of(GuardedLog, ".pow("))


class Reciprocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0]


class WithCustomFunction(nn.Linear):
    def forward(self, x):
        return Reciprocal.apply(super().forward(x))


def test_a_custom_autograd_function_is_named(run):
    train_on(WithCustomFunction(3, 2, bias=False), run, [with_zero_row(2)], torch.mean)
    result = tt.replay(WithCustomFunction(3, 2, bias=False), run)
    assert (result.phase, result.op, result.samples) == ("backward", "Reciprocal", [2])


class Squares(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return torch.bmm(y[:, None], y[:, :, None]).flatten().sin()


@pytest.mark.parametrize("half", ["autocast", "weights", "autocast within forward"])
def test_an_overflow_of_float16_goes_away_in_float32(run, half):
    model, x = Squares(8, 8), torch.randn(5, 8)
    x[3] *= 1000
    if half == "autocast within forward":  # As Accelerate does it.
        model = nn.Sequential(model)
        model.forward = torch.autocast("cpu", torch.float16)(model.forward)
    elif half == "weights":
        model, x = model.half(), x.half()
    with torch.autocast("cpu", torch.float16, enabled=half == "autocast"):
        train_on(model, run, [(x,)], torch.mean)
    fresh = nn.Sequential(Squares(8, 8)) if half == "autocast within forward" else Squares(8, 8)
    result = tt.replay(fresh, run)
    assert (result.op, result.samples) == ("bmm", [3])
    assert "goes away in float32: the largest float16 is 65504" in result.message


class Scores(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return torch.bmm(-y, y.mT).softmax(-1)


def test_an_overflow_to_minus_inf_is_not_taken_for_a_mask(run):
    x = torch.randn(5, 1, 8)
    x[3] *= 1000
    train_on(Scores(8, 8).half(), run, [(x.half(),)])
    result = tt.replay(Scores(8, 8), run)
    assert (result.op, result.samples) == ("bmm", [3])
    assert "mask" not in result.message.replace(__file__, "")


def test_an_input_with_minus_inf_is_blamed_if_it_is_no_mask(run):
    x = torch.rand(6, 6)
    x[4, 1] = 0
    train_on(regressor(), run, [(torch.rand(6, 6).log(),), (x.log(),)])
    result = tt.replay(regressor(), run)
    assert (result.phase, result.op, result.samples) == ("input", None, [4])


class WithMissingTargets(Distance):
    def forward(self, x, y):
        errors = self.length(self.embed(x)).log() - y
        return errors[~y.isnan()]


def test_targets_that_mark_what_is_missing_with_nan_get_no_blame(run):
    y = torch.tensor([1, torch.nan, 1, 1, 1, 1, 1])
    train_on(WithMissingTargets(), run, [(*with_zero_row(row), y) for row in ([], [], 5)])
    result = tt.replay(WithMissingTargets(), run)
    assert (result.op, result.samples) == ("log", [5])


class Averages(nn.Linear):
    def __init__(self):
        super().__init__(3, 3, bias=False)
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("center", torch.zeros(3))

    def forward(self, x):
        y = super().forward(x) - self.center
        y = y / x.abs().sum(1, keepdim=True)
        self.center = 0.9 * self.center + 0.1 * y.detach().mean(0)
        return self.norm(y)


@pytest.mark.parametrize("watch", ["full", "light"])
def test_buffers_that_the_step_has_spoiled_are_not_its_cause(tmp_path, watch):
    train_on(Averages(), tmp_path / "op", [with_zero_row([]), with_zero_row(2)], watch=watch)
    result = tt.replay(Averages(), tmp_path / "op")
    assert (result.op, result.line, result.samples) == ("div", line_of(Averages, "y / x"), [2])

    model = Averages()
    model.center[1] = torch.nan
    train_on(model, tmp_path / "buffer", [with_zero_row([])], watch=watch)
    result = tt.replay(Averages(), tmp_path / "buffer")
    assert (result.phase, result.op) == ("parameter", None)
    assert "center holds" in result.message


def wrap_in_lambda(model):
    inner = model.forward
    model.forward = lambda x: inner(x) + 0 * model.embed.weight.sum()


@pytest.mark.parametrize(
    "wrap",
    [
        wrap_in_lambda,
        lambda m: setattr(m, "forward", torch.autocast("cpu", enabled=False)(m.forward)),
        lambda m: setattr(m, "forward", torch.compile(m.forward, backend="eager")),
        lambda m: m.register_forward_hook(lambda _m, _i, y: y + m.embed.weight.sum()),
    ],
)
def test_a_function_that_holds_the_model_is_given_the_copy(run, wrap):
    train_on(Distance(), run, [with_zero_row(5)], torch.mean)
    wrap(model := Distance())
    result = tt.replay(model, run)
    assert (result.op, result.samples) == ("sqrt", [5])
    assert model.embed.weight.grad is None


def test_code_that_reaches_the_callers_model_in_another_way_is_refused(run):
    train_on(Distance(), run, [with_zero_row(5)], torch.mean)
    models = [Distance()]
    models[0].register_forward_hook(lambda _m, _i, y: y + models[0].embed.weight.sum())
    with pytest.raises(ValueError, match=r"^the model's code reaches embed\.weight"):
        tt.replay(models[0], run)
    assert models[0].embed.weight.grad is None


class Lottery(nn.Linear):
    """Whether it fails depends on all three random generators."""

    def forward(self, x):
        zeroed = F.dropout(super().forward(x), 0.002, self.training)
        return 1 / zeroed + random.random() + np.random.rand()


def test_dropout_masks_come_again_and_the_callers_state_stays(run):
    model = Lottery(4, 8)
    train_on(
        model,
        run,
        [(torch.randn(6, 4),) for _ in range(40)],
        torch.mean,
        on_nonfinite="skip",
        on_spike=None,
    )
    model.eval()
    model.weight.grad = gradient = torch.ones(8, 4)
    weights = copy.deepcopy(model.state_dict())
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]

    result = tt.replay(model, run)
    assert (result.reproduced, result.op) == (True, "reciprocal")
    assert not model.training
    assert model.weight.grad is gradient
    assert_equal(gradient.numpy(), torch.ones(8, 4))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    np.testing.assert_equal(np.random.get_state()[1:3], states[2])


def test_the_snapshot_has_the_weights_from_before_the_update_and_only_on_request(run):
    model, before = regressor(), {}

    def spoil(x, y):
        before.update(copy.deepcopy(model.state_dict()))
        wrong_targets(x, y)

    record(run, 45, {40: spoil}, model, snapshot=True)
    trial = tt.create_trial(run)
    for name, value in before.items():
        assert trial.tensor(f"snapshot/state/{name}").steps() == [40]
        assert_equal(trial.tensor(f"snapshot/state/{name}").value(40), value)
    assert "snapshot/manifest" in trial.tensor_names(collection="snapshot")
    assert not [name for name in trial.tensor_names() if "snapshot" in name]


def test_without_the_option_no_data_is_written(run):
    def spoil(x, y):
        x.fill_(1234.5)

    _, (warning,) = record(run, 45, {40: spoil})
    assert "snapshot=True" in warning
    assert "snapshot" not in tt.create_trial(run).collections()
    assert not any(
        np.full(4, 1234.5, np.float32).tobytes() in one.read_bytes() for one in run.iterdir()
    )
    with pytest.raises(tt.TensortapError, match="snapshot=True"):
        tt.replay(regressor(), run)


def test_snapshots_do_not_change_the_training(tmp_path):
    weights = []
    for snapshot in (False, True):
        torch.manual_seed(1)
        model, _ = record(tmp_path / str(snapshot), 45, {40: huge_inputs}, snapshot=snapshot)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_limits_of_snapshots_are_explained(tmp_path):
    faults = dict.fromkeys([5, 15, 25], nan_input)
    _, told = record(
        tmp_path / "few", 30, faults, snapshot=True, max_snapshots=2, on_nonfinite="skip"
    )
    assert ["max_snapshots (2)" in one for one in told] == [False, False, True]
    assert tt.replay(regressor(), tmp_path / "few", step=15).samples == [2]
    with pytest.raises(tt.TensortapError, match="max_snapshots"):
        tt.replay(regressor(), tmp_path / "few", step=25)
    with pytest.raises(
        tt.TensortapError, match=r"no incident at step 6\. It has them at 5, 15, 25"
    ):
        tt.replay(regressor(), tmp_path / "few", step=6)

    _, (told,) = record(tmp_path / "small", 8, faults, snapshot=True, max_snapshot_bytes=2000)
    size = sum(4 * one.numel() for one in regressor().parameters()) + 4 * BATCH * 6
    assert f"would take {size} bytes, and the limit is 2000. Raise max_snapshot_bytes" in told
    with pytest.raises(tt.TensortapError, match="max_snapshot_bytes"):
        tt.replay(regressor(), tmp_path / "small")


def test_frozen_weights_are_left_out_if_they_do_not_fit(run):
    model = regressor()
    model.b.requires_grad_(False)
    _, (told,) = record(run, 8, {5: nan_input}, model, snapshot=True, max_snapshot_bytes=2000)
    assert "leaves out the frozen weights" in told
    result = tt.replay(model, run)
    assert result.samples == [2]
    assert "from your model" in result.message


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (
            lambda m: setattr(m, "head", nn.Linear(24, 2)),
            r"head.weight has the shape \(2, 24\), but had \(1, 24\)",
        ),
        (lambda m: setattr(m, "act", nn.Tanh()), "act is a Tanh, but was a ReLU"),
        (lambda m: delattr(m, "act2"), "it lacks the module act2"),
        (lambda m: m.add_module("extra", nn.Identity()), "the run has no module extra"),
        (lambda m: setattr(m.a, "bias", None), "it lacks a.bias"),
    ],
)
def test_another_model_is_refused_with_the_difference(run, change, difference):
    record(run, 3, {2: nan_input}, snapshot=True)
    change(model := regressor())
    with pytest.raises(ValueError, match=difference):
        tt.replay(model, run)


class Flaky(nn.Linear):
    faults = ()

    def forward(self, x):
        return super().forward(x) * next(iter(Flaky.faults), 1)


@pytest.mark.parametrize("fault", [torch.nan, 1000])
def test_a_fault_that_does_not_come_again_points_to_the_hardware(run, monkeypatch, fault):
    faults = {40: lambda *_: monkeypatch.setattr(Flaky, "faults", [fault])}
    record(run, 41, faults, Flaky(6, 1), snapshot=True)
    monkeypatch.undo()
    result = tt.replay(Flaky(6, 1), run)
    assert (result.reproduced, result.op, result.samples) == (False, None, [])
    assert "hardware" in result.message


def test_a_fault_of_the_loss_is_not_blamed_on_the_hardware(run):
    def loss(output):
        return (output.flatten() * (torch.arange(BATCH) != 4)).abs().sqrt().mean()

    train_on(regressor(), run, [batch()[:1]], loss)
    result = tt.replay(regressor(), run)
    assert (result.phase, result.op, result.samples) == ("loss", None, [4])
    assert "hardware" not in result.message


def test_a_penalty_on_the_weights_is_the_first_suspect_if_the_model_is_sound(run):
    model = regressor()
    model.b.weight.data[0, 0] = 0
    train_on(model, run, [batch()[:1]], lambda y: y.mean() + model.b.weight.square().sqrt().sum())
    result = tt.replay(model, run)
    assert (result.reproduced, result.op) == (False, None)
    assert "Check whether a term of the loss, such as a penalty" in result.message


def test_a_bad_target_and_a_bad_weight_are_named(tmp_path):
    model, criterion, (x, y) = regressor(), nn.MSELoss(), batch()
    y[6] = torch.nan
    with tt.attach(model, tmp_path / "target", snapshot=True, on_nonfinite="raise") as hook:
        hook.register_loss(criterion)
        with pytest.raises(tt.NonFiniteError):
            criterion(model(x), y)
    result = tt.replay(model, tmp_path / "target")
    assert (result.phase, result.layer, result.samples) == ("input", "MSELoss", [6])

    model.b.weight.data[0, 0] = torch.inf
    train_on(model, tmp_path / "weight", [(x,)])
    result = tt.replay(regressor(), tmp_path / "weight")
    assert (result.phase, result.layer, result.samples) == ("parameter", "b", [])


Pair = collections.namedtuple("Pair", "x scale")


@dataclasses.dataclass(frozen=True)
class Settings:
    offset: torch.Tensor
    dtype: torch.dtype


class WithContainers(nn.Linear):
    def forward(self, pair, extras, *, mode, settings):
        assert (mode, extras["names"], extras[3]) == ("log", ["a", None], (np.float32(2), 1.5))
        assert extras["lengths"] == list(range(100))
        np.testing.assert_array_equal(extras["table"], np.arange(6).reshape(2, 3).T, strict=True)
        x = pair.x.relu_().to(settings.dtype) * pair.scale  # It changes its input in place.
        return (x + settings.offset).log() + super().forward(x)


def test_arguments_of_all_kinds_come_back(run):
    model, x = WithContainers(3, 3), torch.ones(4, 3)
    x[2, 1] = -1
    extras = {"names": ["a", None], 3: (np.float32(2), 1.5)}
    extras |= {"lengths": list(range(100)), "table": np.arange(6).reshape(2, 3).T}
    with tt.attach(model, run, snapshot=True) as hook:
        settings = Settings(torch.zeros(3), torch.float32)
        hook.save_scalar("loss", model(Pair(x, 2), extras, mode="log", settings=settings).sum())
    result = tt.replay(model, run)
    assert (result.op, result.samples) == ("log", [2])
    assert tt.create_trial(run).tensor("snapshot/call_0/input_0").value(0)[2, 1] == -1


def test_an_argument_that_cannot_be_saved_is_named(run):
    class Takes(nn.Linear):
        def forward(self, x, generator):
            return super().forward(x)

    train_on(Takes(1, 1), run, [(torch.tensor([[torch.nan]]), random.Random())])
    with pytest.raises(tt.TensortapError, match="was given a Random"):
        tt.replay(Takes(1, 1), run)


@pytest.mark.parametrize("watch", ["full", "light"])
def test_a_loop_that_calls_the_layers_itself_is_replayed(run, watch):
    model = nn.ModuleDict(
        {"first": nn.Sequential(nn.Linear(3, 3, bias=False)), "second": Distance()}
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tt.attach(model, run, optimizer=optimizer, snapshot=True, watch=watch):
        for row in ([], [], 2):
            model["second"](model["first"](*with_zero_row(row))).mean().backward()
            optimizer.step()
    result = tt.replay(model, run)
    assert (result.op, result.layer, result.samples) == ("sqrt", "second", [2])


def test_a_reported_incident_has_a_snapshot_only_before_the_update(run):
    model = regressor()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tt.attach(model, run, optimizer=optimizer, snapshot=True) as hook:
        loss = model(batch()[0]).sum()
        hook.report_incident("in time")
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        model(batch()[0]).sum().backward()
        optimizer.step()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            hook.report_incident("too late")
    assert "only after the weights could have been updated" in str(caught[0].message)
    assert f"the gradient norm is {norm:.3g}" in tt.replay(model, run).message
    with pytest.raises(tt.TensortapError, match="has no snapshot"):
        tt.replay(model, run, step=1)


@pytest.mark.parametrize("watch", ["full", "light"])
@pytest.mark.parametrize("whole_step", [False, True])
def test_a_compiled_run_is_replayed(run, watch, whole_step):
    class Scaled(Distance):
        def forward(self, x, *, factor):
            return {"loss": self.length(self.embed(x) * factor).mean()}

    def loss_of(x):
        with torch.autocast("cpu", torch.bfloat16):
            return called(x, factor=2)["loss"]

    torch.compiler.reset()
    model = Scaled()
    compiled = partial(torch.compile, backend="aot_eager", fullgraph=True)
    called, step = (model, compiled(loss_of)) if whole_step else (compiled(model), loss_of)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tt.attach(model, run, optimizer=optimizer, snapshot=True, watch=watch):
        for row in ([], [], [], 4):
            step(*with_zero_row(row)).backward()
            optimizer.step()
    result = tt.replay(called, run)
    assert (result.op, result.phase, result.samples) == ("sqrt", "backward", [4])
    assert "also happens in float32" in result.message


def test_a_spike_of_a_compiled_model_comes_again_with_other_dropout_masks(run):
    def make():
        return nn.Sequential(nn.Dropout(0.3), regressor())

    def other_masks(graph, _inputs):
        """It stands in for inductor, which draws its own random numbers."""
        return lambda *inputs: (torch.rand(7), graph(*inputs))[1]

    torch.compiler.reset()
    model = torch.compile(make(), backend=other_masks)
    record(run, 45, {40: partial(huge_inputs, rows=[3])}, model, snapshot=True)
    result = tt.replay(make(), run)
    assert (result.reproduced, result.samples) == (True, [3])
