import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[1] / "python"))


@pytest.fixture
def run(tmp_path):
    """Where a test records to."""
    return tmp_path / "run"
