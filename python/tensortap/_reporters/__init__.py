"""Turns a run into files: the HTML report, tables, arrays and TensorBoard events."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from tensortap._errors import StorageError, TensortapError


@contextlib.contextmanager
def replacing(path: Path, what: str) -> Iterator[Path]:
    """Yield a temporary file that replaces `path` only if the block succeeds.

    A pipe or a device must not be replaced, so it is yielded itself. `what` names the output in
    error messages.
    """
    try:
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
