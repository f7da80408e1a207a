"""Each tensor's curves and raw values, as NumPy's npz."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from tensortap._errors import StorageError, warn
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._reporters.export.tables import Progress, columns_of


def _arrays_of(tensor: Tensor, mode: modes) -> Iterator[tuple[str, NDArray[Any]]]:
    columns = columns_of(tensor, mode)
    yield from columns.items()
    # A raw value of one element is in the column "value".
    rows = np.flatnonzero(columns["numel"] != 1)
    places = zip(
        *(columns[name][rows].tolist() for name in ("step", "mode", "worker")), strict=True
    )
    for row, place in zip(rows, places, strict=True):
        try:
            if tensor._is_raw(*place):
                yield f"raw:{row}", tensor.value(*place)
        except StorageError as error:
            warn(str(error))


def write_npz(path: Path, tensors: Sequence[Tensor], mode: modes, progress: Progress) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for done, tensor in enumerate(tensors, 1):
            # Each key is a member of a zip file, so a slash in a name would make it a path.
            name = quote(tensor.name, safe="")
            for key, array in _arrays_of(tensor, mode):
                with archive.open(f"{name}:{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
            progress(done, len(tensors))
