"""Turns a run into files: the HTML report, tables, arrays and TensorBoard events."""

import contextlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from tensortap._arguments import Location, Url
from tensortap._bucket.client import Bucket
from tensortap._errors import ArgumentError, StorageError, TensortapError


@contextlib.contextmanager
def replacing(path: Location, what: str) -> Iterator[Path]:
    """Yield a temporary file that replaces `path` only if the block succeeds.

    A pipe or a device must not be replaced, so it is yielded itself. `what` names the output in
    error messages.
    """
    try:
        if isinstance(path, Url):
            with tempfile.NamedTemporaryFile(prefix="tensortap-") as file:
                yield Path(file.name)
                Bucket(path).write(path, file.file)
            return
        if path.exists() and not path.is_file():
            yield path
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.parent / f".tensortap-{uuid.uuid4().hex}"
        draft.touch()  # A folder that cannot be written fails here, before the slow work.
        try:
            yield draft
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except (TensortapError, BrokenPipeError):
        raise
    except OSError as error:
        raise StorageError(
            f"cannot write {what} to {str(path)!r}: {error.strerror or error}."
            " Name a file in a folder that can be written."
        ) from error


def dataset_files(folder: Location, depth: int = 0) -> list[Location]:
    """Return the files of an earlier `export --dataset`. Raises if the folder holds others too."""
    if isinstance(folder, Url):
        names = [entry.name for entry in Bucket(folder).list(folder)]
    else:
        names = os.listdir(folder) if folder.is_dir() else []
    names = [name for name in names if not name.startswith((".", "_"))]  # Engines skip these too.
    pattern = (r"mode=\w+", r"worker=.+", r"part-\d+\.parquet")[depth]
    if others := [name for name in names if not re.fullmatch(pattern, name)]:
        raise ArgumentError(
            f"{str(folder)!r} holds {others[0]!r}, which is no part of a dataset."
            " Name a new folder."
        )
    if depth == 2:
        return [folder / name for name in names]
    return [file for name in names for file in dataset_files(folder / name, depth + 1)]
