"""What a GPU records, from the hook to the file, against NumPy in float64."""

import copy

import numpy as np
import pytest
import torch
from device_jobs import TEN_ONLY, DeviceHooks, Training, assert_same_weights, doubles, network
from support import (
    EVERY_STEP,
    LAYOUTS,
    OUTLIERS,
    RAW,
    SKETCH,
    TEN,
    assert_equal,
    assert_outliers,
    assert_sketch,
    assert_statistics,
    with_outliers,
)
from torch import nn

import tensortap as tt

WIDE = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
NARROW = [torch.float8_e4m3fn, torch.float8_e5m2]
ALL_KINDS = tt.ReductionConfig([*TEN, "histogram", "median", "dead_units"])


def assert_distribution(recorded, step, values):
    finite = values[np.isfinite(values)]
    assert recorded.reduction_value(step, "median") == pytest.approx(np.median(finite), rel=1e-12)
    edges, counts = recorded.histogram(step)
    assert counts.tolist() == np.histogram(finite, edges)[0].tolist()
    assert counts.sum() == finite.size


@pytest.mark.parametrize("dtype", WIDE, ids=str)
def test_reductions_are_right_and_the_training_thread_never_waits(gpu, run, dtype):
    job = Training(network(), gpu.device, dtype)
    plain = DeviceHooks(job.model)
    with job.attach(run, save_config=EVERY_STEP, reduction_config=ALL_KINDS) as hook:
        hook.save_scalar("loss", job.train())  # The first use of a dtype checks its kernels.
        with gpu.never_waiting():
            loss = job.train()
            hook.save_scalar("loss", loss)
            hook.step()

    plain.assert_recorded(run, 1)
    trial = tt.create_trial(run)
    for name, tensor in plain.seen.items():
        assert_distribution(trial.tensor(name), 1, doubles(tensor))
    dead = (doubles(plain.seen["2_0/output_0"]) == 0).all(axis=0).mean()
    assert trial.tensor("2_0/output_0").reduction_value(1, "dead_units") == pytest.approx(dead)
    assert trial.tensor("loss").value(1) == loss.item()


@pytest.mark.parametrize("dtype", WIDE + NARROW, ids=str)
def test_each_dtype_with_nans_and_zeros_and_in_any_layout(gpu, run, dtype):
    values = 3 * torch.randn(211, 331) + 1
    values[::7, ::5], values[3, :9] = 0, torch.nan
    whole = values.to(dtype).to(gpu.device)
    views = [whole, whole.T, whole[1:], whole[:, ::2]]
    model = nn.Identity()
    options = {"save_config": EVERY_STEP, "reduction_config": ALL_KINDS, "watch": False}
    with tt.attach(model, run, **options):
        for view in views:
            model(view)
    recorded = tt.create_trial(run).tensor("Identity_0/output_0")
    expected = doubles(whole)
    for step, view in enumerate([expected, expected.T, expected[1:], expected[:, ::2]]):
        assert_statistics(recorded.reduction_values(step), view)
        assert_distribution(recorded, step, view)


def test_autocast_mixes_dtypes_in_one_step(gpu, run):
    job = Training(network(), gpu.device)
    job.loss = torch.autocast(gpu.device.type, torch.bfloat16)(job.loss)
    plain = DeviceHooks(job.model)
    with job.attach(run, save_config=EVERY_STEP, reduction_config=TEN_ONLY):
        job.train(2)
    assert {tensor.dtype for tensor in plain.seen.values()} == {torch.float32, torch.bfloat16}
    plain.assert_recorded(run, 1)


def test_raw_values_are_exact(gpu, run):
    job = Training(network(), gpu.device)
    plain = DeviceHooks(job.model)
    with job.attach(run, save_config=EVERY_STEP, reduction_config=RAW):
        job.train(2)
    for name, tensor in plain.seen.items():
        assert_equal(tt.create_trial(run).tensor(name).value(1), tensor.cpu())


def test_raw_values_are_taken_in_stream_order(gpu, run):
    stream = gpu.Stream()
    with tt.Hook(run) as hook, gpu.stream(stream):
        value = torch.zeros(2**20, device=gpu.device)
        with gpu.never_waiting():
            for _ in range(3):
                hook.save_tensor("x", value.add_(1))
                hook.step()
    values = tt.create_trial(run).tensor("x").values()
    assert [np.unique(value).tolist() for value in values.values()] == [[1], [2], [3]]


@pytest.mark.parametrize(
    "options",
    [{}, {"watch": "full"}, {"save_all": True, "save_config": EVERY_STEP, "reduction_config": RAW}],
    ids=["defaults", "full watch", "everything raw"],
)
def test_training_is_bit_identical(gpu, run, options):
    job = Training(network(), gpu.device)
    twin = Training(copy.deepcopy(job.model), gpu.device, x=job.x)
    with job.attach(run, **options):
        assert job.train(4).item() == twin.train(4).item()
    assert_same_weights(job.model, twin.model)


def test_two_devices_in_one_step(gpu, run):
    if gpu.is_real and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    devices = [torch.device(gpu.device.type, gpu.device.index + index) for index in range(2)]
    model, values = nn.Sequential(nn.Identity(), nn.Identity()), torch.randn(100)
    model[1].forward = lambda x: 2 * x.to(devices[1])
    with tt.attach(model, run, reduction_config=TEN_ONLY) as hook:
        hook.save_tensor("raw", model(values.to(devices[0])))
    trial = tt.create_trial(run)
    assert_equal(trial.tensor("raw").value(0), 2 * values)
    assert_statistics(trial.tensor("0_0/output_0").reduction_values(0), doubles(values))
    assert_statistics(trial.tensor("1_0/output_0").reduction_values(0), 2 * doubles(values))


@pytest.mark.parametrize("dtype", [*WIDE, torch.float8_e5m2], ids=str)
def test_outliers_in_any_layout(gpu, run, dtype):
    values = with_outliers().to(dtype)
    whole = values.to(gpu.device)
    with tt.Hook(run, save_config=EVERY_STEP, reduction_config=OUTLIERS) as hook:
        for layout in LAYOUTS.values():
            hook.observe("x", layout(whole))
            hook.step()
    for step, layout in enumerate(LAYOUTS.values()):
        assert_outliers(tt.create_trial(run).tensor("x"), step, layout(values.double()).numpy())


@pytest.mark.parametrize("dtype", [*WIDE, torch.float8_e5m2, torch.int32], ids=str)
def test_a_sketch_in_any_layout(gpu, run, dtype):
    values = with_outliers().nan_to_num(0, 0, 0) if dtype is torch.int32 else with_outliers()
    values = values.to(dtype)
    whole = values.to(gpu.device)
    with tt.Hook(run, save_config=EVERY_STEP, reduction_config=SKETCH) as hook:
        for layout in LAYOUTS.values():
            hook.observe("x", layout(whole))
            hook.step()
    for step, layout in enumerate(LAYOUTS.values()):
        assert_sketch(tt.create_trial(run).tensor("x"), step, layout(values.double()).numpy())


def test_the_exponents_of_a_gradient_are_without_the_loss_scale(gpu, run):
    model = nn.Linear(30, 20).to(gpu.device)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler(gpu.device.type, 1024.0),
    )
    with tt.attach(model, run, optimizer=optimizer, scaler=scaler, reduction_config=OUTLIERS):
        scaler.scale(model(torch.randn(5, 30).to(gpu.device)).square().mean()).backward()
    assert_outliers(
        tt.create_trial(run).tensor("gradient/weight"), 0, doubles(model.weight.grad) / 1024
    )


def test_attention_and_the_loop_are_checked_without_a_wait(gpu, run):
    model, x = nn.MultiheadAttention(8, 2), torch.randn(5, 3, 8)
    with tt.attach(model, run / "cpu"), torch.no_grad():
        model(x, x, x)
    model, x = model.to(gpu.device), x.to(gpu.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        model(x, x, x)[0].square().mean().backward()
        optimizer.step()

    with tt.attach(model, run / "gpu", optimizer=optimizer):
        step()
        with gpu.never_waiting():
            for _ in range(7):
                step()
    on_cpu, on_gpu = (tt.create_trial(run / name) for name in ("cpu", "gpu"))
    for name in on_cpu.tensor_names(collection="attention"):
        np.testing.assert_allclose(
            on_gpu.tensor(name).value(0), on_cpu.tensor(name).value(0), rtol=1e-4
        )
    assert len(on_gpu.tensor_names(collection="attention")) == 2
    assert on_gpu.check()[0].rule == "gradients_not_cleared"
