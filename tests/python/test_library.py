"""Choosing the recorder library that fits torch, and compiling one if the package has none."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from command import COMMAND, as_json

import tensortap as tt
from tensortap import _library
from tensortap._library import compiler
from tensortap._library.installed_torch import InstalledTorch

RECORD = """
import sys, torch, tensortap as tt
model = torch.nn.Linear(2, 1, bias=False)
with tt.attach(model, sys.argv[1]):
    model(torch.tensor([3.0, 4.0])).backward()
print(tt.create_trial(sys.argv[1]).tensor("gradient/weight").reduction_value(0, "l2"))
"""


@pytest.fixture
def from_source(tmp_path):
    """The variables for a copy of the package without recorder libraries, and an empty cache."""
    package = Path(tt.__file__).parent
    shutil.copytree(package, tmp_path / "site/tensortap", ignore=shutil.ignore_patterns("torch-*"))
    if (bundled := package.with_name("tensortap.libs")).exists():
        (tmp_path / "site/tensortap.libs").symlink_to(bundled)
    own = {"PYTHONPATH": str(tmp_path / "site"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    return {**os.environ, **own}


def execute(command, environment):
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def fake_torch(folder, version):
    folder.mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "version.py").write_text(f"__version__ = {version!r}")
    return InstalledTorch(folder)


def test_ranks_that_start_at_once_compile_the_library_once(from_source, tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    commands = [[sys.executable, "-c", RECORD, tmp_path / str(rank)] for rank in range(4)]
    jobs = [subprocess.Popen(command, env=from_source, **pipes) for command in commands[:3]]
    outputs, errors = zip(*(job.communicate() for job in jobs), strict=True)
    assert outputs == ("5.0\n",) * 3, errors
    assert sum(f"compiling the recorder for torch {torch.__version__}" in e for e in errors) == 1
    assert sum("waiting for another process" in text for text in errors) == 2

    without_compiler = {**from_source, "PATH": "", "CXX": ""}
    later = execute(commands[3], without_compiler)
    assert (later.stdout, later.stderr) == ("5.0\n", "")
    report = json.loads(execute([*COMMAND, "doctor", "--json"], without_compiler).stdout)
    assert report["problems"] == []
    assert str(tmp_path / "cache") in report["recorder"]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PATH": "", "CXX": ""}, "no C++ compiler was found. Install g++"),
        ({"CXX": "g++-99"}, "in CXX, 'g++-99', was not found"),
        ({"CXX": "g++ -fno-such-flag"}, "-fno-such-flag"),
        ({"XDG_CACHE_HOME": "/dev/null/cache"}, "Set XDG_CACHE_HOME"),
    ],
)
def test_what_keeps_it_from_compiling_is_named(from_source, tmp_path, variables, message):
    environment = {**from_source, **variables}
    result = execute([*COMMAND, "run", "-o", tmp_path / "run", "-m", "this"], environment)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert not list(tmp_path.glob("cache/**/*.so"))


@pytest.mark.parametrize(
    ("version", "chosen"),
    [
        ("2.12.0", "torch-2.12"),
        ("2.12.3+cu130", "torch-2.12"),
        ("2.12.1+rocm7.1", "torch-2.12"),
        ("2.13.0+cpu", "torch-2.13.0+cpu"),
        ("2.12.0.dev20260101+cpu", None),
        ("2.12.0a0+git1234.nv26.01", None),
        ("2.120.0", None),
    ],
)
def test_a_library_serves_the_releases_of_its_minor_version(tmp_path, monkeypatch, version, chosen):
    monkeypatch.setattr(compiler, "LIBRARIES", tmp_path)
    for name in ("torch-2.12", "torch-2.13", "torch-2.13.0+cpu"):
        (tmp_path / name).mkdir()
        (tmp_path / name / compiler.FILE_NAME).touch()
    found = _library.shipped_library(fake_torch(tmp_path / "torch", version))
    assert (found and found.parent.name) == chosen


def test_each_torch_has_a_place_of_its_own_in_the_cache(tmp_path):
    versions = ["2.17.0", "2.17.0+cpu", "2.18.0"]
    paths = {_library.path_in_cache(fake_torch(tmp_path / one, one)) for one in versions}
    assert len(paths) == 3


@pytest.mark.parametrize(
    ("before", "message"),
    [("sys.modules['torch'] = None", "pip install 'torch>=2.11'"), ("", "this is 2.9.1")],
)
def test_recording_says_which_torch_to_install(tmp_path, before, message):
    fake_torch(tmp_path / "torch", "2.9.1")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {before}\n"
    code += "import tensortap; tensortap.attach(None, 'run')"
    result = execute([sys.executable, "-c", code], os.environ)
    assert "DependencyError: recording needs torch" in result.stderr
    assert message in result.stderr


def test_the_doctor_reports_each_part():
    report = as_json("doctor")
    assert report["problems"] == []
    assert report["torch"].startswith(torch.__version__)
    assert report["recorder"].startswith("works")
    assert {"compiler", "GPU kernels", "cache"} <= set(report)


def test_the_doctor_fails_if_recording_cannot_work(from_source):
    result = execute([*COMMAND, "doctor"], {**from_source, "PATH": "", "CXX": ""})
    assert result.returncode == 1
    assert "apt-get install g++" in result.stdout
