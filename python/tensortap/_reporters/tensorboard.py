"""TensorBoard events from a recorded run."""

from collections.abc import Callable
from pathlib import Path

from tensortap import _arguments as check
from tensortap._query.trial import Trial


def export_tensorboard(
    trial: Trial, folder: Path, progress: Callable[[int, int], None] | None = None
) -> None:
    """Write the run's events to `folder`, in place of its earlier ones there.

    `progress` is given the number of tensors done, and their total.
    """
    trial._run.export_tensorboard(check.path("folder", folder), progress)
