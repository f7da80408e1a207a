"""The Keras and MXNet adapters without their frameworks. tests/peers has them with."""

import importlib
import sys

import pytest

import tensortap as tt


@pytest.mark.parametrize("name", ["keras", "mxnet"])
def test_the_import_says_what_to_install(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=f"Run: pip install {name}") as raised:
        importlib.import_module(f"tensortap.integrations.{name}")
    assert isinstance(raised.value, tt.TensortapError)
