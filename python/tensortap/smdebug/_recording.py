"""A tensortap Hook with smdebug's conventions, and smdebug's rules for reusing a folder."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensortap as tt
from tensortap._arguments import Url
from tensortap._errors import RunExistsError, warn
from tensortap._record.hook import _open_hooks
from tensortap._record.sources import Frontend
from tensortap.smdebug.exceptions import SMDebugRuntimeError

if TYPE_CHECKING:
    import torch

END_MARKER = "training_job_end.ts"


def _tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    from torch import Tensor

    if isinstance(value, Tensor):
        if type(value).__name__ == "Tensor":
            yield value
    elif isinstance(value, tuple | list) and depth < 32:
        for item in value:
            if isinstance(item, Tensor | tuple | list):
                yield from _tensors_in(item, depth + 1)


class Recording(tt.Hook):
    def _frontend(self) -> Frontend:
        return dataclasses.replace(
            super()._frontend(),
            # The recorder numbers the tensors itself, and needs only that their keys differ.
            flatten=lambda key, value: [
                (f"{key}.{i}", one) for i, one in enumerate(_tensors_in(value))
            ],
            conventions="smdebug",
        )

    def is_open(self) -> bool:
        return self in _open_hooks

    def save_if_selected(self, name: str, value: object) -> None:
        """Save the tensors in `value` as outputs of `name`, if a collection asks for them."""
        for tensor in _tensors_in(value):
            self._recorder.save_if_selected(f"{name}_output_0", tensor)
        self._deliver()


def recordings_in(folder: str) -> list[Recording]:
    """The open recordings of this process that write to the folder."""
    ours = [hook for hook in list(_open_hooks) if isinstance(hook, Recording)]
    return [hook for hook in ours if os.path.realpath(hook._folder) == os.path.realpath(folder)]


def open_recording(folder: str, **options: Any) -> Recording:
    """As in smdebug, only a finished run is refused. An unfinished one is moved to a subfolder."""
    finished = SMDebugRuntimeError(
        f"{folder!r} holds a finished run. Choose another out_dir, or remove that folder."
    )
    if os.path.exists(os.path.join(folder, END_MARKER)):
        raise finished
    abandoned = recordings_in(folder)
    for earlier in abandoned:
        # Scripts and notebooks often remove the folder, and make the next hook without a close.
        with warnings.catch_warnings(), contextlib.suppress(tt.TensortapError):
            warnings.simplefilter("ignore", tt.TensortapWarning)
            earlier.close()
    options |= {"watch": False, "include_collections": ()}
    try:
        return Recording(folder, **options)
    except RunExistsError as refusal:
        if (rank := refusal.rank) is None:  # Another process is writing the run.
            raise
        if not abandoned and tt.create_trial(folder)._run.state() == "finished":
            raise finished from None
        if isinstance(folder, Url):
            raise SMDebugRuntimeError(
                f"{folder!r} holds an unfinished run. Choose another out_dir, or remove that run."
            ) from None
    kept = _move_to_subfolder(Path(folder), f"worker_{rank}")
    recording = Recording(folder, **options)
    warn(f"the unfinished run in {folder!r} has moved to {str(kept)!r}. Remove it if not needed.")
    return recording


def _move_to_subfolder(folder: Path, worker: str) -> Path:
    """Move one worker's files. Each rank looks only at its own, so all choose the same folder."""
    places = (folder / f"unfinished-{number}" for number in itertools.count(1))
    kept = next(place for place in places if not any(place.glob(f"{worker}.*")))
    kept.mkdir(exist_ok=True)
    for path in folder.glob(f"{worker}.*.tensortap*"):
        path.rename(kept / path.name)
    return kept
