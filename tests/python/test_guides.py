"""Each guide's scripts and commands run as printed, and give the output that it shows."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from command import COMMAND

GUIDES = sorted((Path(__file__).parents[2] / "docs/guides").glob("*.md"))
# Fractions may differ between processors. Steps, counts, names and words may not.
FRACTION = re.compile(r"(?<![\w.])-?\d+(\.\d+(e[+-]\d+)?|e[+-]\d+)(?!\w|\.\w)")


def normalized(text):
    return " ".join(FRACTION.sub("#", text).split())


def run_guide(text, folder):
    """Yields the output that the guide shows for each command, and the one that it gives."""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            (folder / block.split()[1]).write_text(block)
            continue
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, _, shown = entry.partition("\n")
            program, *words = shlex.split(command)
            result = subprocess.run(
                [*{"tensortap": COMMAND, "python": [sys.executable]}[program], *words],
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                check=False,
            )
            assert result.returncode in (0, 1), result.stdout
            assert "Traceback" not in result.stdout
            yield shown, result.stdout.replace(f"{folder}/", "")


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_a_guide_runs_as_printed(guide, tmp_path):
    outputs = list(run_guide(guide.read_text(), tmp_path))
    assert outputs
    for shown, given in outputs:
        parts = [re.escape(normalized(part)) for part in shown.split("...")]
        assert re.fullmatch(".*".join(parts), normalized(given)), given
