"""Runs the `tensortap` command as a user does."""

import contextlib
import json
import signal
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


@contextlib.contextmanager
def serving(*runs):
    command = [*COMMAND, "view", *map(str, runs), "--port", "0", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            yield json.loads(job.stdout.readline())["url"]
        finally:
            job.send_signal(signal.SIGINT)
            errors = job.communicate()[1]
    assert job.returncode == 0, errors
