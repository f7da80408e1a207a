"""These tests run on a real GPU if there is one, and otherwise on the mock of tests/mock_gpu.

The mock changes torch for the whole process, so give this folder a pytest session of its own.
"""

import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).resolve().parents[1]
sys.path += [str(TESTS / "python"), str(TESTS / "mock_gpu")]
pytest.register_assert_rewrite("devices", "device_jobs", "faults", "support")


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)


@pytest.fixture
def run(tmp_path):
    """Where a test records to."""
    return tmp_path / "run"


@pytest.fixture(scope="session")
def _opened(tmp_path_factory):
    import devices

    with pytest.MonkeyPatch.context() as patch:
        gpu = devices.open_gpu()
        if not gpu.is_real:
            patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
            patch.setattr(torch.cuda, "CUDAGraph", gpu.Graph)
        yield gpu


@pytest.fixture
def gpu(_opened):
    yield _opened
    _opened.restore()


@pytest.fixture
def mock(gpu):
    if gpu.is_real:
        pytest.skip("needs the counters or the faults of the mock")
    return gpu


@pytest.fixture
def cuda(gpu):
    if not gpu.is_real:
        pytest.skip("needs a real GPU")
    return gpu
