"""Where two runs part."""

from __future__ import annotations

from dataclasses import dataclass

from tensortap import _arguments as check
from tensortap._modes import modes
from tensortap._query.trial import Trial


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The first place at which two runs differ. `tensor` is None if one only ran for longer."""

    step: int
    tensor: str | None
    message: str
    mode: modes = modes.TRAIN
    worker: str | None = None
    layer: str | None = None
    call: int | None = None
    only_in_a: tuple[str, ...] = ()
    only_in_b: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.message


def diff(
    a: Trial | check.PathLike, b: Trial | check.PathLike, rtol: float = 1e-4, atol: float = 1e-7
) -> Difference | None:
    """The first tensor, in execution order, that differs between two runs; None if none does.

    If all that they share agrees, a tensor or a step that only one run has is the difference.
    """
    # Here, so that importing tensortap does not wait for NumPy.
    from tensortap._query.diff.search import find_difference

    return find_difference(a, b, rtol, atol)
