"""The examples in the docstrings run, and print what they say."""

import doctest
import importlib
import warnings
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from support import EVERY_STEP
from torch import nn

import tensortap as tt
import tensortap.smdebug.pytorch as smd

PACKAGE = Path(tt.__file__).parent
MODULES = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in PACKAGE.rglob("*.py")
    if ">>>" in path.read_text() and "integrations" not in path.parts
)
DOCSTRINGS = [
    docstring
    for module in MODULES
    for docstring in doctest.DocTestFinder().find(importlib.import_module(module))
    if docstring.examples
]


@pytest.fixture
def names(tmp_path, monkeypatch):
    """What the examples may use without defining it. They may also read runs/a and runs/b."""
    monkeypatch.chdir(tmp_path)
    x = torch.randn(16, 4)
    for run in ("runs/b", "runs/a"):
        model = nn.Sequential(OrderedDict(fc=nn.Linear(4, 2)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with tt.attach(model, run, optimizer=optimizer, save_config=EVERY_STEP, save_all=True) as h:
            for _ in range(3):
                optimizer.zero_grad()
                loss = model(x).square().mean()
                loss.backward()
                h.save_scalar("loss", loss)
                h.save_scalar("val_loss", loss)
                optimizer.step()
    trial = tt.create_trial("runs/a")
    modules = {"tt": tt, "smd": smd, "warnings": warnings, "torch": torch, "nn": nn}
    hook = tt.Hook("runs/open")
    yield {**modules, "model": model, "x": x, "trial": trial, "hook": hook}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The examples register modules that they never call.
        hook.close()


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda docstring: docstring.name)
def test_the_examples_run(names, docstring):
    docstring.globs |= names
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(docstring)
    assert result.attempted > 0
    assert result.failed == 0
