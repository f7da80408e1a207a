"""Converts tables to Arrow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tensortap._errors import DependencyError
from tensortap._query.rows import LABELS, TEXTS, Batch, is_integer

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    raise DependencyError("Arrow and Parquet need pyarrow. Run: pip install pyarrow") from error

_ROWS_AT_ONCE = 1 << 16


def schema_of(names: Sequence[str]) -> Any:
    return pa.schema(
        (name, pa.string() if name in TEXTS else pa.int64() if is_integer(name) else pa.float64())
        for name in names
    )


def stream_of(batches: Iterable[Batch], schema: Any) -> Any:
    parts = (part for batch in batches for part in record_batches(batch, schema))
    return pa.RecordBatchReader.from_batches(schema, parts)


def parquet_writer(file: Any, schema: Any) -> Any:
    # Measured numbers hardly ever repeat, so only the others gain from a dictionary.
    repeating = [field.name for field in schema if field.type != pa.float64()]
    return pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=repeating)


def record_batches(batch: Batch, schema: Any, *, for_file: bool = False) -> Iterator[Any]:
    return (_record_batch(part, schema, for_file) for part in batch.parts(_ROWS_AT_ONCE))


def _record_batch(batch: Batch, schema: Any, for_file: bool) -> Any:
    """A number that a tensor never saved is null.

    With `for_file`, a missing "numel" is -1, as in the other exported files.
    """

    def array(name: str, kind: Any) -> Any:
        if name in LABELS or name in TEXTS:
            values, chosen = batch.choices(name)
            return pa.array(values, kind).take(chosen)
        if name == "numel" and for_file:
            return pa.array(batch.column(name))
        numbers = batch.numbers[name]
        # These columns are NaN only where they were not saved. In the others, NaN may be the value.
        if is_integer(name) or name in ("wall_time", "loss_scale"):
            return pa.array(numbers, mask=np.isnan(numbers)).cast(kind, safe=False)
        return pa.array(numbers, mask=~batch.saved[name][batch.owners])

    return pa.record_batch([array(field.name, field.type) for field in schema], schema=schema)
