"""Builds the pandas table of `Trial.to_dataframe`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap._errors import DependencyError
from tensortap._modes import modes
from tensortap._query.table import LABELS, STEP_COLUMNS, Columns, columns_of, is_integer, labels_of
from tensortap._query.tensor import Tensor

try:
    import pandas as pd
except ImportError as error:
    raise DependencyError("to_dataframe needs pandas. Run: pip install pandas") from error


def to_dataframe(
    tensors: Sequence[Tensor], step: int | None, mode: modes, worker: str | None
) -> pd.DataFrame:
    parts = [_rows_of(tensor, step, mode, worker) for tensor in tensors]
    if not parts:
        return pd.DataFrame(columns=[*LABELS, *STEP_COLUMNS])

    def joined(name: str) -> NDArray[Any]:
        return np.concatenate(
            [part.get(name, np.full(len(part["step"]), np.nan)) for part in parts]
        )

    names = dict.fromkeys(name for part in parts for name in part)
    frame = pd.DataFrame({name: joined(name) for name in names})
    # These columns have gaps, which pandas's Int64 allows and NumPy's int64 does not.
    with_gaps = [name for name in names if is_integer(name) and name not in STEP_COLUMNS]
    frame = frame.astype(dict.fromkeys(with_gaps, "Int64"))
    if frame["loss_scale"].isna().all():
        del frame["loss_scale"]
    if (frame["numel"] < 0).any():
        frame["numel"] = frame["numel"].astype("Int64").mask(frame["numel"] < 0)
    return frame.sort_values("global_step", kind="stable", ignore_index=True)


def _rows_of(tensor: Tensor, step: int | None, mode: modes, worker: str | None) -> Columns:
    columns = columns_of(tensor, mode, worker)
    workers = columns["worker"]
    kept = np.full(len(workers), True)
    if worker is None and len(workers):
        kept &= workers == workers[0]
    if step is not None:
        kept &= columns["global_step" if mode is modes.GLOBAL else "step"] == step
    labels = {name: np.full(len(workers), one, object) for name, one in labels_of(tensor).items()}
    return {name: column[kept] for name, column in (labels | columns).items()}
