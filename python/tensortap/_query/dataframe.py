"""Builds the pandas table of `Trial.to_dataframe`."""

from collections.abc import Sequence

import numpy as np

from tensortap._errors import DependencyError
from tensortap._query.parts import batches_of
from tensortap._query.rows import LABELS, STEP_COLUMNS, is_integer
from tensortap._query.table import LAST_STEP, Query

try:
    import pandas as pd
except ImportError as error:
    raise DependencyError("to_dataframe needs pandas. Run: pip install pandas") from error


def to_dataframe(query: Query, step: int | None, workers: Sequence[str | None]) -> pd.DataFrame:
    if not query.names:
        return pd.DataFrame(columns=[*LABELS, *STEP_COLUMNS])
    steps = (0, LAST_STEP) if step is None else (step, step)
    columns = ["loss_scale", *query.table(*steps).reductions]
    names = [*LABELS, *STEP_COLUMNS, *columns]
    parts = [
        [batch.column(name) for name in names]
        for batch in batches_of(query, workers, columns, *steps)
    ]
    frame = pd.DataFrame(
        dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))
    )
    # These columns have gaps, which pandas's Int64 allows and NumPy's int64 does not.
    with_gaps = [name for name in names if is_integer(name) and name not in STEP_COLUMNS]
    frame = frame.astype(dict.fromkeys(with_gaps, "Int64"))
    if frame["loss_scale"].isna().all():
        del frame["loss_scale"]
    if (frame["numel"] < 0).any():
        frame["numel"] = frame["numel"].astype("Int64").mask(frame["numel"] < 0)
    return frame.sort_values("global_step", kind="stable", ignore_index=True)
