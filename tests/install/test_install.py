"""Installs the package in each way that the docs name. `scripts/test-install` runs this."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DIST = Path(os.environ.get("TENSORTAP_DIST", ROOT / "dist")).resolve()
UV = [sys.executable, "-m", "uv"]
# The last patch release of each minor version. The wheel was built against the first.
RELEASES = ["2.11.0", "2.12.1", "2.13.0", "2.14.1", "2.15.0", "2.16.0"]
SCRIPT = """
import torch
class Root(torch.nn.Module):
    def forward(self, x):
        return (x - 100).sqrt()
model = torch.nn.Sequential(torch.nn.Linear(4, 4))
model.add_module("root", Root())
optimizer = torch.optim.SGD(model.parameters())
model(torch.ones(2, 4)).sum().backward()
optimizer.step()
"""


def execute(*command, status=0, **variables):
    environment = {**os.environ, **variables}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stdout[-5000:] + result.stderr[-5000:]
    return result


def package(source):
    if source == "git":
        return f"git+file://{ROOT}"
    tag = f"cp{sys.version_info.major}{sys.version_info.minor}"
    (path,) = DIST.glob(f"*-{tag}-manylinux*.whl" if source == "wheel" else "*.tar.gz")
    return str(path)


@pytest.fixture
def python(tmp_path, monkeypatch):
    """That of a new environment with nothing in it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    Path("train.py").write_text(SCRIPT)
    execute(sys.executable, "-m", "venv", "venv")
    yield tmp_path / "venv/bin/python"
    shutil.rmtree(tmp_path / "venv")


def record_a_nan(python, **variables):
    result = execute(python.with_name("tensortap"), "run", "-o", "run", "train.py", **variables)
    assert "at train step 0, in the forward pass of root" in result.stderr
    return result.stderr


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_it_installs_and_reads_without_torch_and_records_with_it(python, source, installer):
    pip = [python, "-m", "pip", "install", "--no-cache-dir"]
    uv = [*UV, "pip", "install", "--python", python, "--refresh-package", "tensortap"]
    execute(*(pip if installer == "pip" else uv), package(source))
    command = python.with_name("tensortap")
    assert "weight" in execute(command, "ls", ROOT / "tests/data/format-1").stdout
    refusal = execute(command, "run", "-o", "run", "train.py", status=2)
    assert "pip install 'torch>=2.11'" in refusal.stderr

    # This lends it the torch of the checkout's environment, without that one's tensortap.
    (packages,) = python.parents[1].glob("lib/*/site-packages")
    (packages / "torch.pth").write_text(str(Path(pytest.__file__).parents[1]))
    no_compiler = {"PATH": ""} if source == "wheel" else {}
    errors = record_a_nan(python, XDG_CACHE_HOME=str(Path("cache").resolve()), **no_compiler)
    assert ("compiling the recorder" in errors) == (source != "wheel")


@pytest.mark.parametrize("release", RELEASES)
def test_the_wheel_serves_each_release_of_torch(python, release):
    packages = [package("wheel"), f"torch=={release}", "pytest", "pandas", "transformers"]
    execute(*UV, "pip", "install", "--python", python, *packages)
    cache = Path("cache").resolve()
    record_a_nan(python, XDG_CACHE_HOME=str(cache), PATH="")
    topics = ["capture", "watch", "light_watch", "attention", "compile", "optimizers", "harmless"]
    tests = [ROOT / f"tests/python/test_{topic}.py" for topic in topics]
    chosen = ["-k", "not pretrained and not inductor and not hugging and not memory"]
    execute(
        python, "-m", "pytest", "-p", "no:cacheprovider", *tests, *chosen, XDG_CACHE_HOME=str(cache)
    )
    assert not (cache / "tensortap/recorders").exists()


def test_the_wheel_needs_no_library_but_the_systems_and_torchs(python):
    execute(*UV, "pip", "install", "--python", python, package("wheel"))
    code = "import tensortap; print(open('/proc/self/maps').read())"
    loaded = {line.split()[-1] for line in execute(python, "-c", code).stdout.splitlines() if line}
    for name in ("libprotobuf", "libpcre2", "libzstd"):
        assert any(name in path and "tensortap.libs" in path for path in loaded)
    (notices,) = python.parents[1].glob("lib/*/site-packages/tensortap-*/licenses/THIRD_PARTY*")
    assert "protobuf" in notices.read_text().lower()
