"""Times each way from nothing to a first recorded step, in an environment that has torch.

Run it with .venv's Python, after scripts/wheel. The peer is the same script without tensortap.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = """
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
model(torch.ones(4)).sum().backward()
optimizer.step()
"""


def seconds(folder: Path, *commands: Sequence[str | Path], **variables: str) -> float:
    own = {"CCACHE_DISABLE": "1", "XDG_CACHE_HOME": tempfile.mkdtemp(dir=folder), **variables}
    start = time.perf_counter()
    for command in commands:
        subprocess.run(command, cwd=folder, env=os.environ | own, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    (wheel,) = ROOT.glob(f"dist/*-cp{sysconfig.get_config_var('py_version_nodot')}-*.whl")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(SCRIPT)
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        (packages,) = folder.glob("venv/lib/*/site-packages")
        (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
        python = str(folder / "venv/bin/python")
        install = [python, "-m", "pip", "install", "--ignore-installed", "--no-deps"]
        record = [python, "-m", "tensortap", "run", "-o", "run", "--overwrite", "train.py"]

        plain = min(seconds(folder, [python, "train.py"]) for _ in range(3))
        times = {"the script alone": plain}
        times["from the wheel, with no compiler"] = seconds(
            folder, [*install, wheel], record, PATH=""
        )
        seconds(folder, [python, "-m", "pip", "uninstall", "--yes", "tensortap"])
        times["from a git URL"] = seconds(folder, [*install, f"git+file://{ROOT}"], record)
        times["with a torch that has no library"] = seconds(folder, record)
    for route, taken in times.items():
        print(f"{route:<36} {taken:6.1f} s {taken / plain:6.1f} times the script alone")


if __name__ == "__main__":
    main()
