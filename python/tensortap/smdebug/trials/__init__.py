"""Reads runs as smdebug does: its own, and tensortap's."""

import os
from typing import Any

from tensortap._arguments import PathLike
from tensortap.smdebug._checks import NO_PROFILER, local_path
from tensortap.smdebug.exceptions import SMDebugNotImplementedError
from tensortap.smdebug.trials.trial import LocalTrial, Trial

__all__ = ["LocalTrial", "Trial", "create_trial"]


def create_trial(
    path: PathLike,
    name: str | None = None,
    profiler: bool = False,
    output_dir: str = "/opt/ml/processing/outputs/",
    **kwargs: Any,
) -> LocalTrial:
    """Open a finished or a live run. The keywords go to LocalTrial."""
    if profiler:
        raise SMDebugNotImplementedError(NO_PROFILER)
    folder = local_path("path", path.strip() if isinstance(path, str) else path)
    return LocalTrial(name or os.path.basename(folder.rstrip("/")), folder, **kwargs)
