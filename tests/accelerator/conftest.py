"""These tests run on the fake device of tests/mock_gpu, as an accelerator that is not NVIDIA's.

It changes torch for the whole process, so give this folder a pytest session of its own.
"""

import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).resolve().parents[1]
sys.path += [str(TESTS / "python"), str(TESTS / "mock_gpu")]
pytest.register_assert_rewrite("device_jobs", "fake_gpu", "faults", "support")


@pytest.fixture
def run(tmp_path):
    """Where a test records to."""
    return tmp_path / "run"


@pytest.fixture
def fake(monkeypatch):
    import fake_gpu

    if torch.version.cuda or torch.version.hip:
        pytest.skip("the fake device needs a CPU build of torch")
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    device = fake_gpu.load(with_driver=False)
    torch.manual_seed(0)
    yield device
    device.restore()
