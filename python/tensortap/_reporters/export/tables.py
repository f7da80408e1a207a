"""A row for each tensor, step and worker, with the columns of `Trial.to_dataframe`."""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap._errors import DependencyError
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._text import printable

Progress = Callable[[int, int], None]
Columns = dict[str, NDArray[Any]]

_LABELS = ("tensor", "layer", "call", "kind")
_PLACE = ("mode", "step", "global_step", "worker", "numel", "wall_time")
_TEXTS = ("tensor", "layer", "kind", "mode", "worker")
_INTEGERS = ("call", "step", "global_step", "numel", "isnan", "isinf", "zeros")
_MODE_NAMES = np.array([mode.name for mode in modes])
_ROWS_IN_A_GROUP = 1 << 16


def columns_of(tensor: Tensor, mode: modes) -> Columns:
    read = tensor._columns(mode, None)
    return {
        "mode": _MODE_NAMES[read["mode"]],
        "step": read["step"],
        "global_step": read["global_step"],
        "worker": np.array(read["worker"], dtype=str),
        "numel": read["numel"],
        "wall_time": read["wall_time"],
        **read["reductions"],
    }


def _labels_of(tensor: Tensor) -> tuple[str, str | None, int | None, str]:
    return tensor.name, tensor.layer, tensor.call, tensor.kind


def _is_integer(column: str) -> bool:
    return column.removeprefix("abs_") in _INTEGERS


def _table(
    tensors: Sequence[Tensor], mode: modes, progress: Progress
) -> tuple[list[str], Iterator[tuple[Tensor, Columns]]]:
    """The header comes first, but any step may add a reduction. So the run is read twice."""
    names = dict.fromkeys(_PLACE)
    # Writing takes most of the time.
    total = 10 * len(tensors)
    for done, tensor in enumerate(tensors, 1):
        names.update(dict.fromkeys(tensor._columns(mode, None)["reductions"]))
        progress(done, total)

    def parts() -> Iterator[tuple[Tensor, Columns]]:
        for done, tensor in enumerate(tensors, 1):
            yield tensor, columns_of(tensor, mode)
            progress(len(tensors) + 9 * done, total)

    return list(names), parts()


def _as_text(label: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    if not isinstance(label, str):
        return label
    label = printable(label)
    return f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label


def _cells(name: str, column: NDArray[Any]) -> list[Any]:
    if column.dtype.kind == "f" and _is_integer(name):
        return [None if count != count else int(count) for count in column.tolist()]
    return list(column.tolist())


def write_csv(path: Path, tensors: Sequence[Tensor], mode: modes, progress: Progress) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        names, parts = _table(tensors, mode, progress)
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*_LABELS, *names])
        for tensor, columns in parts:
            labels = [repeat(_as_text(label)) for label in _labels_of(tensor)]
            cells = [_cells(n, columns[n]) if n in columns else repeat(None) for n in names]
            writer.writerows(zip(*labels, *cells, strict=False))


def write_parquet(path: Path, tensors: Sequence[Tensor], mode: modes, progress: Progress) -> None:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise DependencyError("Parquet needs pyarrow. Run: pip install pyarrow") from error

    def array(name: str, column: NDArray[Any] | None, length: int) -> Any:
        if column is None:
            return pa.nulls(length, schema.field(name).type)
        # A count is NaN only at a step that did not save it.
        return pa.array(column, from_pandas=_is_integer(name)).cast(schema.field(name).type)

    names, parts = _table(tensors, mode, progress)
    schema = pa.schema(
        (name, pa.string() if name in _TEXTS else pa.int64() if _is_integer(name) else pa.float64())
        for name in (*_LABELS, *names)
    )
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        batches: list[Any] = []
        waiting = 0
        for tensor, columns in parts:
            length = len(columns["step"])
            arrays = [
                pa.repeat(pa.scalar(label, schema.field(name).type), length)
                for name, label in zip(_LABELS, _labels_of(tensor), strict=True)
            ]
            arrays += [array(name, columns.get(name), length) for name in names]
            batches.append(pa.record_batch(arrays, schema=schema))
            waiting += length
            if waiting >= _ROWS_IN_A_GROUP or tensor is tensors[-1]:
                writer.write_table(pa.Table.from_batches(batches, schema))
                batches, waiting = [], 0
