"""Writes a run as TensorBoard events, CSV, Parquet or npz, some tensors at a time."""

from __future__ import annotations

import csv
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from tensortap._arguments import Location, Progress, Url
from tensortap._bucket.client import Bucket
from tensortap._errors import DamagedValueError, warn
from tensortap._modes import modes
from tensortap._query.parts import batches_of
from tensortap._query.rows import (
    LABELS,
    STEP_COLUMNS,
    TEXTS,
    Batch,
    is_integer,
)
from tensortap._query.table import Query, batch_of, groups_by_schedule
from tensortap._query.trial import Trial
from tensortap._reporters import dataset_files, replacing
from tensortap._text import printable

_CSV_ROWS_AT_ONCE = 1 << 14
_ROWS_IN_A_DATASET_FILE = 1 << 22


def export_tensorboard(trial: Trial, folder: Path, progress: Progress | None = None) -> None:
    """Write the run's events to `folder`, and remove the run's earlier events from it."""
    trial._run.export_tensorboard(folder, progress)


def export_table(
    kind: str, path: Location, trial: Trial, names: list[str], mode: modes, progress: Progress
) -> None:
    """Write "csv", "parquet", "dataset" or "npz". Only a dataset has the column "loss_scale"."""
    workers = trial.workers()
    query = trial._query(names, mode, is_any_worker=True)
    # The header comes first, but any step may add a reduction to it.
    reductions = query.table().reductions
    if kind == "dataset":
        _write_dataset(path, query, workers, reductions, progress)
        return

    def batches() -> Iterator[Batch]:
        done = 0
        for batch in batches_of(query, workers, [*reductions, *(["_is_raw"] * (kind == "npz"))]):
            yield batch
            progress(done := done + len(batch.tensors), len(names))
            del batch  # Free it before the next one is read.

    write = {"csv": _write_csv, "parquet": _write_parquet, "npz": _write_npz}[kind]
    with replacing(path, "the export") as draft:
        write(draft, [*STEP_COLUMNS, *reductions], batches())


def _spreadsheet_safe(label: object) -> object:
    """Quote a name that starts like a formula, so that a spreadsheet does not run it."""
    if not isinstance(label, str):
        return label
    label = printable(label)
    return f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label


def _cells(batch: Batch, name: str) -> list[Any]:
    if name in LABELS or name in TEXTS:
        values, chosen = batch.choices(name)
        column = np.array([*map(_spreadsheet_safe, values)], dtype=object)[chosen]
    elif name in STEP_COLUMNS:
        column = batch.column(name)
    elif is_integer(name):
        return [None if count != count else int(count) for count in batch.column(name).tolist()]
    else:
        column = np.where(batch.saved[name][batch.owners], batch.column(name), np.array(None))
    return list(column.tolist())


def _write_csv(path: Path, columns: list[str], batches: Iterator[Batch]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(names := [*LABELS, *columns])
        for batch in batches:
            for part in batch.parts(_CSV_ROWS_AT_ONCE):
                writer.writerows(zip(*(_cells(part, name) for name in names), strict=True))


def _write_parquet(path: Path, columns: list[str], batches: Iterator[Batch]) -> None:
    from tensortap._query import arrow

    schema = arrow.schema_of([*LABELS, *columns])
    with path.open("wb") as file, arrow.parquet_writer(file, schema) as writer:
        for batch in batches:
            parts = arrow.record_batches(batch, schema, for_file=True)
            list(map(writer.write_batch, parts))
            del batch


def _write_dataset(
    folder: Location, query: Query, workers: list[str], reductions: list[str], progress: Progress
) -> None:
    """Write Parquet files into a folder for each mode and worker, as Hive and Spark name them."""
    from tensortap._query import arrow

    columns = ["loss_scale", *reductions]
    names = [name for name in (*LABELS, *STEP_COLUMNS, *columns) if name not in ("mode", "worker")]
    schema = arrow.schema_of(names)
    obsolete = set(dataset_files(folder))
    chosen_modes = list(modes) if query.mode is modes.GLOBAL else [query.mode]
    parts = [
        replace(query, mode=m, worker=w, is_exact_mode=True) for m in chosen_modes for w in workers
    ]
    parts = [part.of(present) for part in parts if (present := part.present())]
    done, total = 0, sum(len(part.names) for part in parts)
    for part in parts:
        place = folder / f"mode={part.mode.name}" / f"worker={quote(str(part.worker), safe='')}"
        number = 0
        for group in groups_by_schedule(part):
            tables = part.of(group).table()._by_steps()
            table = next(tables, None)
            while table is not None:
                path, number, rows = place / f"part-{number:05}.parquet", number + 1, 0
                with (
                    replacing(path, "the export") as draft,
                    arrow.parquet_writer(draft, schema) as writer,
                ):
                    while table is not None and rows < _ROWS_IN_A_DATASET_FILE:
                        for batch in arrow.record_batches(batch_of([table], columns), schema):
                            writer.write_batch(batch)
                            rows += batch.num_rows
                        table = next(tables, None)
                obsolete.discard(path)
            progress(done := done + len(group), total)
    if isinstance(folder, Url):
        Bucket(folder).remove([str(file) for file in obsolete])
    else:
        for file in obsolete:
            Path(file).unlink()


def _arrays_of(
    batch: Batch, position: int, columns: dict[str, NDArray[Any]]
) -> Iterator[tuple[str, NDArray[Any]]]:
    rows = slice(*np.searchsorted(batch.owners, [position, position + 1]))
    own = {name: column[rows] for name, column in columns.items()}
    for name, column in own.items():
        if name in STEP_COLUMNS or batch.saved[name][position]:
            yield name, column.astype(str) if name in TEXTS else column
    # A raw value of one element is in the column "value".
    for row in np.flatnonzero((own["numel"] != 1) & (batch.numbers["_is_raw"][rows] == 1)).tolist():
        place = int(own["step"][row]), own["mode"][row], own["worker"][row]
        try:
            yield f"raw:{row}", batch.tensors[position].value(*place)
        except DamagedValueError as error:
            warn(str(error))


def _write_npz(path: Path, names: list[str], batches: Iterator[Batch]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for batch in batches:
            columns = {name: batch.column(name) for name in names}
            for position, tensor in enumerate(batch.tensors):
                # Each key is a member of a zip file, so a slash in a name would make it a path.
                name = quote(tensor.name, safe="")
                for key, array in _arrays_of(batch, position, columns):
                    with archive.open(f"{name}:{key}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
