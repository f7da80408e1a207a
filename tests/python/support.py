"""Models and independent references that several test files use."""

import os
import socket
import subprocess
import sys
import textwrap
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import tensortap as tt

EVERY_STEP = tt.SaveConfig(save_interval=1)
RAW = tt.ReductionConfig(save_raw_tensor=True)
TEN = ["min", "max", "mean", "std", "l1", "l2", "abs_max", "isnan", "isinf", "zeros"]
TRAIN, EVAL, PREDICT, GLOBAL = tt.modes


def attach_raw(model, run, **options):
    """Records every collection, raw, at every step."""
    options = {"save_config": EVERY_STEP, "reduction_config": RAW, "save_all": True, **options}
    return tt.attach(model, run, **options)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def train(model, steps, optimizer=None):
    losses = []
    for _ in range(steps):
        model.zero_grad()
        loss = model(torch.randn(3, 4)).square().mean()
        loss.backward()
        if optimizer:
            optimizer.step()
        losses.append(loss.item())
    return losses


def array(tensor):
    return tensor.detach().clone().numpy()


def assert_equal(recorded, expected):
    expected = array(expected) if isinstance(expected, torch.Tensor) else expected
    np.testing.assert_array_equal(recorded, expected, strict=True)


class PlainHooks:
    """What torch's own hooks see of one step, under the names that tensortap documents."""

    def __init__(self, model):
        self.seen = {}
        self.calls = Counter()
        for path, module in model.named_modules():
            name = path or type(model).__name__
            module.register_forward_hook(lambda _m, _i, output, name=name: self.take(name, output))

    def take(self, layer, output):
        prefix = f"{layer}_{self.calls[layer]}/output_"
        self.calls[layer] += 1
        if isinstance(output, torch.Tensor):
            output = (output,)
        for key, value in output.items() if isinstance(output, dict) else enumerate(output):
            if isinstance(value, torch.Tensor):
                self.keep(f"{prefix}{key}", value)
                if value.requires_grad:
                    value.register_hook(lambda g, key=key: self.keep(f"gradient/{prefix}{key}", g))

    def keep(self, name, tensor):
        self.seen[name] = array(tensor)


def reference(values):
    """The ten statistics by NumPy, in float64."""
    values = np.asarray(values, dtype=np.float64).ravel()
    finite = values[np.isfinite(values)]
    counts = {
        "isnan": np.isnan(values).sum(),
        "isinf": np.isinf(values).sum(),
        "zeros": (values == 0).sum(),
    }
    if finite.size == 0:
        return dict.fromkeys(TEN, np.nan) | counts
    return counts | {
        "min": finite.min(),
        "max": finite.max(),
        "mean": finite.mean(),
        "std": finite.std(ddof=1) if finite.size > 1 else np.nan,
        "l1": np.abs(finite).sum(),
        "l2": np.sqrt(np.square(finite).sum()),
        "abs_max": np.abs(finite).max(),
    }


def assert_statistics(recorded, values):
    """Within the documented accuracy."""
    expected = reference(values)
    finite = max(np.isfinite(np.asarray(values, dtype=np.float64)).sum(), 1)
    tolerances = {
        "mean": {"abs": np.nan_to_num(1e-5 * expected["l1"] / finite)},
        "std": {"rel": 1e-4, "abs": 0},
        "l1": {"rel": 1e-5, "abs": 0},
        "l2": {"rel": 1e-5, "abs": 0},
    }
    for name in TEN:
        tolerance = tolerances.get(name, {"abs": 0})
        assert recorded[name] == pytest.approx(expected[name], nan_ok=True, **tolerance), name


def run_python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def run_on_two_ranks(script, *arguments):
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, script, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert job.returncode == 0, job.stderr


OUTLIERS = tt.ReductionConfig(["kurtosis", "abs_argmax", "exponents", "channel_rms"])


def assert_outliers(recorded, step, values, worker=None, with_channels=True):
    """Compares those four reductions with NumPy's, for a float64 array."""
    is_finite = np.isfinite(values)
    deviations = values[is_finite] - values[is_finite].mean()
    kurtosis = (deviations**4).mean() / (deviations**2).mean() ** 2
    numbers = recorded.reduction_values(step, worker=worker)
    assert numbers["kurtosis"] == pytest.approx(kurtosis, rel=1e-4)
    assert numbers["abs_argmax"] == np.where(is_finite, np.abs(values), -1).argmax()
    bins = np.frexp(values[is_finite & (values != 0)])[1] + 126
    assert_equal(recorded.exponents(step, worker=worker), np.bincount(bins.clip(0, 255), None, 256))
    if with_channels:
        rows = np.moveaxis(
            np.where(is_finite, values, np.nan), 1 if values.ndim in (4, 5) else -1, 0
        )
        rms = np.sqrt(np.nanmean(rows.reshape(len(rows), -1) ** 2, axis=1))
        np.testing.assert_allclose(recorded.channel_rms(step, worker=worker), rms, rtol=1e-5)


SKETCH = tt.ReductionConfig([*TEN, "sketch"])


def sketch_of(values):
    """Runs store sketches, so this definition must never change."""

    def hashed(x):
        x = x.astype(np.uint32) + np.uint32(0x1E3779B9)
        x = (x ^ x >> 16) * np.uint32(0x21F0AAAD)
        x = (x ^ x >> 15) * np.uint32(0x735A2D97)
        return (x ^ x >> 15).astype(np.int64)

    rows, columns = np.divmod(np.arange(values.size), 256)
    of_row = hashed(rows)
    is_negative = (of_row ^ hashed(~(of_row // 256 % 2048 + columns))) >> 31
    terms = np.nan_to_num(values.ravel(), posinf=0, neginf=0) * (1 - 2 * is_negative)
    return np.bincount((of_row + columns) % 256, terms, 256)


def assert_sketch(recorded, step, values, worker=None):
    expected = sketch_of(values)
    found = recorded._sketch(step, None, worker)
    np.testing.assert_allclose(found, expected, atol=1e-6 * np.linalg.norm(expected))


def with_outliers():
    """Returns heavy-tailed images with zeros, NaN and two equally large extremes."""
    images = torch.randn(6, 20, 21, 33) ** 3 + 0.5
    images[:, :, ::4], images[2, 3, 5, :9], images[1, 1, 1, 1] = 0, torch.nan, 1e-30
    images[3, 2, 19, 7], images[3, 17, 1, 4] = -256, 256
    return images


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(1, 3),
    "strided": lambda x: x[1:, :, :, 1::2],
    "matrix": lambda x: x.flatten(0, 2),
    "transposed matrix": lambda x: x.flatten(1).T,
    "expanded": lambda x: x[3:4, :, None].expand(3, -1, 2, -1, -1),
}


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]
