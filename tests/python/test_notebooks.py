"""What a notebook needs: running a cell again, HTML forms and plots."""

import html
import sys

import matplotlib.figure
import nbclient
import nbformat
import numpy as np
import pytest
import torch
from support import mlp, train

import tensortap as tt

NAME = "<img src=x onerror=alert(1)> $a_$"
TRAIN_CELL = f"""
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
hook = tt.attach(model, "run", optimizer=optimizer, save_interval=2, overwrite=True)
for step in range(steps):
    optimizer.zero_grad()
    loss = model(torch.randn(3, 4) / (step != 5)).square().mean()
    loss.backward()
    optimizer.step()
    hook.save_scalar({NAME!r}, step)
hook.flush()
"""


def test_a_notebook_in_a_real_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    shown = {
        "trial = tt.create_trial('run'); trial": ["Still running", "1 incident", "weights"],
        "trial.tensor('0.weight')": ["parameter of 0 (Linear)", "(2, 4)", "abs_max"],
        f"trial.tensor({NAME!r})": [html.escape(NAME), "value"],
        "trial.check()": ["nonfinite", "train 5"],
        "trial.incidents()[0]": ["nonfinite", "train 5"],
        "tt.compare('run', 'run')": ["error", "0.weight"],
    }
    plot = f"trial.tensor({NAME!r}).plot();"
    start = f"import sys, torch, tensortap as tt; steps = 20; assert sys.prefix == {sys.prefix!r}"
    cells = [start, TRAIN_CELL, "steps = 9", TRAIN_CELL, *shown, plot]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(one) for one in cells])
    nbclient.execute(notebook, cwd=str(tmp_path), kernel_name="python3", timeout=120)

    for cell, parts in zip(notebook.cells[4:], shown.values(), strict=False):
        markup = cell.outputs[-1].data["text/html"]
        assert "<table>" in markup
        assert "<img" not in markup
        assert [part for part in parts if part not in markup] == []
    assert "image/png" in notebook.cells[-1].outputs[-1].data
    assert max(tt.create_trial(tmp_path / "run").steps()) < 9


def test_overwrite_takes_the_hooks_off_a_model_that_is_attached_again(run):
    model = mlp()
    tt.attach(model, run, save_interval=1)
    train(model, 5)
    with pytest.raises(ValueError, match="bad regex"):
        tt.attach(model, run, overwrite=True, include_regex="[")
    with pytest.raises(FileExistsError):
        tt.attach(model, run)
    train(model, 1)
    with tt.attach(model, run.parent / "." / run.name, save_interval=1, overwrite=True):
        train(model, 2)
    assert tt.create_trial(run).steps() == [0, 1]
    assert not any(module._forward_hooks for module in model.modules())


def test_overwrite_leaves_the_hooks_of_other_runs_and_ranks_open(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    hooks = []
    for folder, rank in [("a", "0"), ("b", "0"), ("a", "1")]:
        monkeypatch.setenv("RANK", rank)
        hooks.append(tt.Hook(tmp_path / folder, overwrite=True))
    for hook in hooks:
        hook.save_scalar("x", 1)
        hook.close()
    assert tt.create_trial(tmp_path / "a").tensor("x").workers(0) == ["worker_0", "worker_1"]


def test_save_interval_changes_only_the_schedule(tmp_path):
    for folder, options in [("default", {}), ("interval", {"save_interval": 3})]:
        model = mlp()
        with tt.attach(model, tmp_path / folder, **options):
            train(model, 8)
    default, interval = (tt.create_trial(tmp_path / name) for name in ("default", "interval"))
    assert interval.tensor_names() == default.tensor_names()
    output = interval.tensor("0_0/output_0")
    assert output.steps() == [0, 3, 6]
    assert "kurtosis" in output.reduction_values(3)


def test_plot_draws_the_saved_numbers_and_marks_a_nan(run):
    values = [torch.randn(5) for _ in range(4)]
    values[2][0] = torch.nan
    with tt.Hook(run, save_interval=1) as hook:
        for step, value in enumerate(values):
            hook.observe("vector", value)
            hook.save_scalar("number", -step)
            hook.step()
    trial = tt.create_trial(run)
    ax = trial.tensor("vector").plot(ax=matplotlib.figure.Figure().subplots())
    curve, mark = ax.lines
    norms = [np.linalg.norm(value.numpy().astype(float)) for value in values]
    np.testing.assert_allclose(
        np.take(curve.get_ydata(), [0, 1, 3]), np.take(norms, [0, 1, 3]), 1e-6
    )
    assert (ax.get_ylabel(), mark.get_xdata()[0]) == ("l2", 2)
    trial.tensor("number").plot(ax=ax)
    assert ax.lines[-1].get_xydata().tolist() == [[0, 0], [1, -1], [2, -2], [3, -3]]
    with pytest.raises(LookupError, match="median"):
        trial.tensor("vector").plot("median", ax=ax)
    with pytest.raises(LookupError, match="no eval step"):
        trial.tensor("vector").plot(mode="eval", ax=ax)
