"""Builds the pandas table of `Trial.to_dataframe`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap._errors import DependencyError
from tensortap._modes import modes
from tensortap._query.tensor import Tensor

try:
    import pandas as pd
except ImportError as error:
    raise DependencyError("to_dataframe needs pandas. Run: pip install pandas") from error

_LEADING = ["tensor", "layer", "call", "kind", "mode", "step", "global_step", "worker", "numel"]
_COUNTS = ("isnan", "isinf", "zeros")


def to_dataframe(
    tensors: Sequence[Tensor], step: int | None, mode: modes, worker: str | None
) -> pd.DataFrame:
    parts = [_rows_of(tensor, step, mode, worker) for tensor in tensors]
    if not parts:
        return pd.DataFrame(columns=[*_LEADING, "wall_time"])

    def joined(name: str) -> NDArray[Any]:
        return np.concatenate(
            [part.get(name, np.full(len(part["step"]), np.nan)) for part in parts]
        )

    names = dict.fromkeys(name for part in parts for name in part)
    frame = pd.DataFrame({name: joined(name) for name in names})
    counts = [name for name in frame.columns if name.removeprefix("abs_") in _COUNTS]
    frame = frame.astype(dict.fromkeys(["call", *counts], "Int64"))
    if frame["loss_scale"].isna().all():
        del frame["loss_scale"]
    if (frame["numel"] < 0).any():
        frame["numel"] = frame["numel"].astype("Int64").mask(frame["numel"] < 0)
    frame["mode"] = frame["mode"].map({member.value: member.name for member in modes})
    return frame.sort_values("global_step", kind="stable", ignore_index=True)


def _rows_of(
    tensor: Tensor, step: int | None, mode: modes, worker: str | None
) -> dict[str, NDArray[Any]]:
    columns = tensor._columns(mode, worker)
    workers = np.array(columns["worker"], dtype=object)
    kept = np.full(len(workers), True)
    if worker is None and len(workers):
        kept &= workers == workers[0]
    if step is not None:
        kept &= columns["global_step" if mode is modes.GLOBAL else "step"] == step
    labels = {
        "tensor": tensor.name,
        "layer": tensor.layer,
        "call": tensor.call,
        "kind": tensor.kind,
    }
    rows = {
        **{name: np.full(len(workers), label, dtype=object) for name, label in labels.items()},
        "mode": columns["mode"],
        "step": columns["step"],
        "global_step": columns["global_step"],
        "worker": workers,
        "numel": columns["numel"],
        "wall_time": columns["wall_time"],
        "loss_scale": np.where(columns["loss_scale"] > 0, columns["loss_scale"], np.nan),
        **columns["reductions"],
    }
    return {name: column[kept] for name, column in rows.items()}
