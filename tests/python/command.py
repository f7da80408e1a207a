"""Runs the `tensortap` command as a user does."""

import json
import subprocess
import sys

COMMAND = [sys.executable, "-m", "tensortap"]


def tensortap(*arguments, status=0):
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert "Traceback" not in result.stderr
    assert result.returncode == status, result.stdout + result.stderr
    return result


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def as_json(*arguments, status=0):
    return strict_json(tensortap(*arguments, "--json", status=status).stdout)
