"""Writes a run as TensorBoard events, CSV, Parquet or npz, one tensor at a time."""

from __future__ import annotations

import csv
import zipfile
from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from tensortap import _arguments as check
from tensortap._arguments import Progress
from tensortap._errors import DependencyError, StorageError, warn
from tensortap._modes import modes
from tensortap._query.table import LABELS, STEP_COLUMNS, Columns, columns_of, is_integer, labels_of
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._reporters import replacing
from tensortap._text import printable

_TEXTS = ("tensor", "layer", "kind", "mode", "worker")
_ROWS_IN_A_GROUP = 1 << 16


def export_tensorboard(trial: Trial, folder: Path, progress: Progress | None = None) -> None:
    """Write the run's events to `folder`, and remove the run's earlier events from it."""
    trial._run.export_tensorboard(check.path("folder", folder), progress)


def export_file(
    kind: str, path: Path, tensors: Sequence[Tensor], mode: modes, progress: Progress
) -> None:
    """Write "csv", "parquet" or "npz", with the columns of `to_dataframe` but "loss_scale"."""
    write = {"csv": _write_csv, "parquet": _write_parquet, "npz": _write_npz}[kind]
    with replacing(path, "the export") as draft:
        write(draft, tensors, mode, progress)


def _table(
    tensors: Sequence[Tensor], mode: modes, progress: Progress
) -> tuple[list[str], Iterator[tuple[Tensor, Columns]]]:
    """Read the run twice: the header comes first, but any step may add a reduction to it."""
    names = dict.fromkeys(STEP_COLUMNS)
    # Writing takes about nine times as long as this first pass.
    total = 10 * len(tensors)
    for done, tensor in enumerate(tensors, 1):
        names.update(dict.fromkeys(tensor._columns(mode, None)["reductions"]))
        progress(done, total)

    def parts() -> Iterator[tuple[Tensor, Columns]]:
        for done, tensor in enumerate(tensors, 1):
            yield tensor, columns_of(tensor, mode)
            progress(len(tensors) + 9 * done, total)

    return list(names), parts()


def _spreadsheet_safe(label: object) -> object:
    """Quote a name that starts like a formula, so that a spreadsheet does not run it."""
    if not isinstance(label, str):
        return label
    label = printable(label)
    return f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label


def _cells(name: str, column: NDArray[Any]) -> list[Any]:
    if column.dtype.kind == "f" and is_integer(name):
        return [None if count != count else int(count) for count in column.tolist()]
    return list(column.tolist())


def _write_csv(path: Path, tensors: Sequence[Tensor], mode: modes, progress: Progress) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        names, parts = _table(tensors, mode, progress)
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*LABELS, *names])
        for tensor, columns in parts:
            labels = [repeat(_spreadsheet_safe(label)) for label in labels_of(tensor).values()]
            cells = [_cells(n, columns[n]) if n in columns else repeat(None) for n in names]
            writer.writerows(zip(*labels, *cells, strict=False))


def _write_parquet(path: Path, tensors: Sequence[Tensor], mode: modes, progress: Progress) -> None:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise DependencyError("Parquet needs pyarrow. Run: pip install pyarrow") from error

    def array(name: str, column: NDArray[Any] | None, length: int) -> Any:
        if column is None:
            return pa.nulls(length, schema.field(name).type)
        # A count is NaN only at a step that did not save it.
        return pa.array(column, from_pandas=is_integer(name)).cast(schema.field(name).type)

    names, parts = _table(tensors, mode, progress)
    schema = pa.schema(
        (name, pa.string() if name in _TEXTS else pa.int64() if is_integer(name) else pa.float64())
        for name in (*LABELS, *names)
    )
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        batches: list[Any] = []
        waiting = 0
        for tensor, columns in parts:
            length = len(columns["step"])
            arrays = [
                pa.repeat(pa.scalar(label, schema.field(name).type), length)
                for name, label in labels_of(tensor).items()
            ]
            arrays += [array(name, columns.get(name), length) for name in names]
            batches.append(pa.record_batch(arrays, schema=schema))
            waiting += length
            if waiting >= _ROWS_IN_A_GROUP or tensor is tensors[-1]:
                writer.write_table(pa.Table.from_batches(batches, schema))
                batches, waiting = [], 0


def _arrays_of(tensor: Tensor, mode: modes) -> Iterator[tuple[str, NDArray[Any]]]:
    columns = columns_of(tensor, mode)
    del columns["loss_scale"]
    for name, column in columns.items():
        yield name, column.astype(str) if name in _TEXTS else column
    # A raw value of one element is in the column "value".
    for row in np.flatnonzero(columns["numel"] != 1).tolist():
        place = int(columns["step"][row]), columns["mode"][row], columns["worker"][row]
        try:
            if tensor._is_raw(*place):
                yield f"raw:{row}", tensor.value(*place)
        except StorageError as error:
            warn(str(error))


def _write_npz(path: Path, tensors: Sequence[Tensor], mode: modes, progress: Progress) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for done, tensor in enumerate(tensors, 1):
            # Each key is a member of a zip file, so a slash in a name would make it a path.
            name = quote(tensor.name, safe="")
            for key, array in _arrays_of(tensor, mode):
                with archive.open(f"{name}:{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
            progress(done, len(tensors))
