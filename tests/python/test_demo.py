"""The demo, as scripts/demo runs it."""

import subprocess
import sys
from pathlib import Path

import tensortap as tt

DEMO = Path(__file__).parents[2] / "examples/digits.py"


def test_the_demo_names_the_planted_fault_and_writes_the_report(tmp_path):
    command = [sys.executable, DEMO, "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr

    assert tt.create_trial(tmp_path / "digits").check() == []
    fault = tt.create_trial(tmp_path / "digits-broken").first_nonfinite()
    assert (fault.layer, fault.phase) == ("log_softmax", "forward")
    printed = " ".join(result.stdout.split())
    assert f"step {fault.step}, in the forward pass of log_softmax" in printed
    *_, place, line = result.stdout.splitlines()
    assert ".half().exp()" in line
    assert place == f"{DEMO}:{DEMO.read_text().splitlines().index(line) + 1}"
    assert "goes away in float32" in printed
    assert "HalfLogSoftmax" in (tmp_path / "digits-broken/report.html").read_text(encoding="utf-8")
