"""The columns that `Trial.to_dataframe` and the exports share. Each saved step is a row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensortap._modes import modes
from tensortap._query.tensor import Tensor

Columns = dict[str, NDArray[Any]]

LABELS = ("tensor", "layer", "call", "kind")
STEP_COLUMNS = ("mode", "step", "global_step", "worker", "numel", "wall_time")
_INTEGERS = ("call", "step", "global_step", "numel", "isnan", "isinf", "zeros")
_MODE_NAMES = np.array([mode.name for mode in modes], dtype=object)


def is_integer(column: str) -> bool:
    return column.removeprefix("abs_") in _INTEGERS


def labels_of(tensor: Tensor) -> dict[str, str | int | None]:
    return dict(zip(LABELS, (tensor.name, tensor.layer, tensor.call, tensor.kind), strict=True))


def columns_of(tensor: Tensor, mode: modes, worker: str | None = None) -> Columns:
    """Return the STEP_COLUMNS, "loss_scale" and the reductions. By default, read every worker."""
    read = tensor._columns(mode, worker)
    return {
        "mode": _MODE_NAMES[read["mode"]],
        "step": read["step"],
        "global_step": read["global_step"],
        "worker": np.array(read["worker"], dtype=object),
        "numel": read["numel"],
        "wall_time": read["wall_time"],
        "loss_scale": np.where(read["loss_scale"] > 0, read["loss_scale"], np.nan),
        **read["reductions"],
    }
