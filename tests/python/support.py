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
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    job = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, script, *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert job.returncode == 0, job.stderr
