"""Reads runs with smdebug's interface, whether smdebug or tensortap wrote them."""

import os
from typing import Any

from tensortap._arguments import PathLike
from tensortap.smdebug._checks import NO_PROFILER, run_location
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
    """Open a finished or a live run for reading.

    Args:
        path: The run's folder.
        name: A name for the trial. By default, the folder's name.
        profiler: Must be False, since tensortap has no profiler.
        output_dir: Accepted as in smdebug, and ignored.
        **kwargs: Further arguments of `Trial`.

    Example:
        >>> trial = smd.create_trial("runs/a")
    """
    if profiler:
        raise SMDebugNotImplementedError(NO_PROFILER)
    folder = run_location("path", path.strip() if isinstance(path, str) else path)
    return LocalTrial(name or os.path.basename(folder.rstrip("/")), folder, **kwargs)
