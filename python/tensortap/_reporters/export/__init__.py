"""A run as CSV, Parquet or npz. One tensor is in memory at a time."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from tensortap._errors import StorageError, TensortapError
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._reporters.export.arrays import write_npz
from tensortap._reporters.export.tables import Progress, write_csv, write_parquet

_WRITERS = {"csv": write_csv, "parquet": write_parquet, "npz": write_npz}


def write(
    kind: str, path: Path, tensors: Sequence[Tensor], mode: modes, progress: Progress
) -> None:
    """The file appears whole or not at all."""
    is_stream = path.exists() and not path.is_file()  # A pipe or a device must not be replaced.
    final = path if is_stream else path.resolve()
    partial = final if is_stream else final.with_name(f".tensortap-export-{os.getpid()}")
    try:
        _WRITERS[kind](partial, tensors, mode, progress)
        if not is_stream:
            partial.replace(final)
    except OSError as error:
        if isinstance(error, TensortapError | BrokenPipeError):
            raise
        reason = error.strerror or error
        raise StorageError(f"cannot write {str(path)!r}: {reason}. Name another place.") from None
    finally:
        if not is_stream and partial.exists():
            partial.unlink()
