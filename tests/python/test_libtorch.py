"""A C++ program with no Python records a model, and Python reads the run.

The program is tests/cpp/libtorch/record_model.cpp, which defines the same model as this file.
"""

import copy
import os
import subprocess
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tensortap as tt

BUILD = Path(os.environ.get("TENSORTAP_BUILD_DIR", Path(__file__).parents[2] / "build" / "dev"))
PROGRAM = BUILD / "tests" / "cpp" / "libtorch" / "record_model"
TOKENS = torch.arange(15).reshape(5, 3) % 10

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch no longer makes TorchScript modules"
)
Script = Callable[[nn.Module], torch.jit.ScriptModule]


class Join(nn.Module):
    def forward(self, parts: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(parts, 1)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.lstm = nn.LSTM(4, 6)
        self.features = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.Tanh())
        self.shared = nn.Linear(6, 6)
        self.relu = nn.ReLU(inplace=True)
        self.join = Join()
        self.norm = nn.LayerNorm(6)
        self.head = nn.Linear(6, 2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.lstm(self.embed(tokens))[0]
        y = self.shared(self.relu(self.shared(self.features(x))))
        return self.head(self.norm(self.join([x, y])))


@pytest.fixture
def net() -> Net:
    torch.manual_seed(0)
    return Net()


def backward(net: Net, criterion: nn.Module) -> None:
    output = net(TOKENS)
    criterion(output, torch.ones_like(output)).backward()


def record_in_cpp(net: Net, folder: Path, script: Script | None = None) -> tt.Trial:
    assert PROGRAM.exists(), f"{PROGRAM} is missing. Run scripts/build."
    torch.save({**net.state_dict(), "tokens": TOKENS}, folder / "tensors.pt")
    command = [PROGRAM, folder / "tensors.pt", folder / "cpp"]
    if script:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*torch.jit.*deprecated")
            warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
            script(copy.deepcopy(net)).save(str(folder / "net.pt"))
        command.append(folder / "net.pt")
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return tt.create_trial(folder / "cpp")


@pytest.mark.parametrize(
    "script",
    [None, pytest.param(lambda model: torch.jit.script(model), marks=needs_torchscript)],
    ids=["native", "scripted"],
)
def test_cpp_and_python_give_the_same_names_and_statistics(
    net: Net, tmp_path: Path, script: Script | None
) -> None:
    cpp = record_in_cpp(net, tmp_path, script)
    criterion = nn.MSELoss()
    with tt.attach(net, tmp_path / "python", save_all=True) as hook:
        hook.register_loss(criterion)
        backward(net, criterion)
        hook.save_tensor("tokens", TOKENS)
    python = tt.create_trial(tmp_path / "python")

    names = python.tensor_names()
    assert {"lstm_0/output_1.1", "join_0/input_0.1", "gradient/features_0/output_0"} <= set(names)
    assert sorted(cpp.tensor_names()) == sorted(names)
    assert cpp.tensor_names(collection="layers") == python.tensor_names(collection="layers")
    for name in names:
        ours, theirs = cpp.tensor(name), python.tensor(name)
        assert (ours.layer, ours.call, ours.kind) == (theirs.layer, theirs.call, theirs.kind)
        assert ours.shape(0) == theirs.shape(0)
        expected = pytest.approx(theirs.reduction_values(0), rel=1e-5, abs=1e-7, nan_ok=True)
        assert ours.reduction_values(0) == expected, name
    comparison = tt.compare(python, cpp)
    assert comparison.first_jump is None
    assert {one.name for one in comparison.errors} == set(names) - {"vitals/grad_norm"}

    net.features[1].reset_running_stats()
    net.join.register_forward_hook(lambda _module, _inputs, y: 1.01 * y)
    with tt.attach(net, tmp_path / "changed", save_all=True):
        backward(net, criterion)
    assert tt.compare(tmp_path / "changed", cpp).first_jump.layer == "join"


def test_python_reads_the_parameters_gradients_and_custom_tensor_of_a_cpp_program(
    net: Net, tmp_path: Path
) -> None:
    trial = record_in_cpp(net, tmp_path)
    backward(net, nn.MSELoss())

    np.testing.assert_array_equal(trial.tensor("tokens").value(0), TOKENS)
    np.testing.assert_array_equal(trial.tensor("head.weight").value(0), net.head.weight.detach())
    gradient = trial.tensor("gradient/head.weight").value(0)
    np.testing.assert_allclose(gradient, net.head.weight.grad, rtol=1e-5)
    for name, parameter in net.named_parameters():
        for recorded, tensor in ((name, parameter.detach()), (f"gradient/{name}", parameter.grad)):
            l2 = pytest.approx(tensor.double().norm().item(), rel=1e-5, abs=1e-7)
            assert trial.tensor(recorded).reduction_value(0, "l2") == l2, recorded


@needs_torchscript
def test_a_traced_module_is_recorded_at_each_of_its_calls(net: Net, tmp_path: Path) -> None:
    trial = record_in_cpp(net, tmp_path, lambda model: torch.jit.trace(model, TOKENS))
    l2s: list[float] = []
    net.shared.register_forward_hook(lambda _m, _in, out: l2s.append(out.norm().item()))
    net(TOKENS)

    names = ["shared_0/output_0", "shared_1/output_0"]
    assert [trial.tensor(name).reduction_value(0, "l2") for name in names] == pytest.approx(l2s)


def test_a_snapshot_from_cpp_is_replayed_in_python(net: Net, tmp_path: Path) -> None:
    result = tt.replay(Net(), record_in_cpp(net, tmp_path))
    backward(net, nn.MSELoss())
    norm = torch.nn.utils.clip_grad_norm_(net.parameters(), torch.inf)
    assert result.reproduced
    assert f"the gradient norm is {norm:.3g}." in result.message
