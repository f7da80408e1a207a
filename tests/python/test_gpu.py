"""Needs a GPU. Skipped without one, unless TENSORTAP_REQUIRE_CUDA=1."""

import contextlib
import copy
import os

import numpy as np
import pytest
import torch
from support import EVERY_STEP, TEN, PlainHooks, assert_equal, assert_statistics, attach_raw
from torch import nn

import tensortap as tt


@pytest.fixture(autouse=True)
def _gpu():
    if not torch.cuda.is_available():
        if os.environ.get("TENSORTAP_REQUIRE_CUDA") == "1":
            pytest.fail("TENSORTAP_REQUIRE_CUDA=1, but torch finds no GPU")
        pytest.skip("no GPU")


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def network(dtype=torch.float32):
    layers = nn.Linear(33, 257), nn.LayerNorm(257), nn.ReLU(inplace=True), nn.Linear(257, 5)
    return nn.Sequential(*layers).to("cuda", dtype)


def step(model, x):
    model.zero_grad()
    loss = model(x).float().square().mean()
    loss.backward()
    return loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_reductions_are_right_and_the_training_thread_never_waits(run, dtype):
    model, x = network(dtype), torch.randn(129, 33, device="cuda", dtype=dtype)
    twin = copy.deepcopy(model)
    plain = PlainHooks(twin)
    plain.keep = lambda name, tensor: plain.seen.update(
        {name: tensor.detach().double().cpu().numpy()}
    )
    step(twin, x)
    for name, parameter in twin.named_parameters():
        plain.keep(name, parameter)
        plain.keep(f"gradient/{name}", parameter.grad)

    config = tt.ReductionConfig([*TEN, "histogram", "median", "dead_units"])
    with tt.attach(model, run, save_config=EVERY_STEP, reduction_config=config) as hook:
        step(model, x)  # The kernels' self-check waits, once.
        with no_sync():
            for _ in range(2):
                hook.save_scalar("loss", step(model, x))
            hook.step()

    trial = tt.create_trial(run)
    for name, values in plain.seen.items():
        recorded = trial.tensor(name)
        assert_statistics(recorded.reduction_values(2), values)
        assert recorded.reduction_values(2) == recorded.reduction_values(1)
        assert recorded.reduction_value(2, "median") == pytest.approx(np.median(values), rel=1e-12)
        edges, counts = recorded.histogram(2)
        assert counts.tolist() == np.histogram(values, edges)[0].tolist()


def test_raw_values_are_taken_in_stream_order(run):
    value, stream = torch.zeros(2**22, device="cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with tt.Hook(run) as hook, torch.cuda.stream(stream), no_sync():
        for _ in range(3):
            torch.cuda._sleep(10_000_000)
            hook.save_tensor("x", value.add_(1))
            hook.step()
    values = tt.create_trial(run).tensor("x").values()
    assert [np.unique(value).tolist() for value in values.values()] == [[1], [2], [3]]


def test_training_is_bit_identical(run):
    model, x = network(), torch.randn(129, 33, device="cuda")
    twin = copy.deepcopy(model)
    with attach_raw(model, run):
        assert torch.equal(step(model, x), step(twin, x))
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


def test_the_watch_names_a_bad_parameter_without_waiting(run):
    model, x, findings = network(), torch.randn(129, 33, device="cuda"), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tt.attach(model, run, optimizer=optimizer, on_nonfinite=findings.append):
        for number in range(6):
            with no_sync() if number else contextlib.nullcontext():
                if number == 3:
                    model[3].bias.data.fill_(float("nan"))
                step(model, x)
                optimizer.step()
    assert [(f.step, f.phase, f.tensor) for f in findings] == [(3, "parameter", "3.bias")]


def test_graph_capture_is_left_alone_with_a_warning(run):
    model, x, graph = network().eval(), torch.randn(129, 33, device="cuda"), torch.cuda.CUDAGraph()

    def capture():
        with tt.attach(model, run, save_config=EVERY_STEP), torch.no_grad():
            expected = model(x)
            with torch.cuda.graph(graph):
                return model(x), expected

    with pytest.warns(tt.TensortapWarning, match="graph"):
        output, expected = capture()
    graph.replay()
    assert torch.equal(output, expected)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_two_devices_in_one_step(run):
    with tt.Hook(run) as hook:
        for index in range(2):
            hook.save_tensor(str(index), torch.full((3,), index, device=f"cuda:{index}"))
    for index in range(2):
        assert_equal(tt.create_trial(run).tensor(str(index)).value(0), np.full(3, index))
