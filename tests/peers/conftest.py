import pytest


@pytest.fixture
def run(tmp_path):
    """Where a test records to."""
    return tmp_path / "run"
