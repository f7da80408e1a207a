"""What to save of a tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tensortap.smdebug._checks import flat_texts
from tensortap.smdebug.core._json_form import JsonForm, as_dict, comma_list
from tensortap.smdebug.exceptions import SMDebugTypeError, SMDebugValueError

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["ALLOWED_NORMS", "ALLOWED_REDUCTIONS", "ReductionConfig"]

ALLOWED_REDUCTIONS = ["min", "max", "mean", "std", "variance", "sum", "prod"]
ALLOWED_NORMS = ["l1", "l2"]

# For each list of a ReductionConfig: the names that it may hold, and their spelling in JSON.
_LISTS = {
    "reductions": (ALLOWED_REDUCTIONS, "{}"),
    "norms": (ALLOWED_NORMS, "{}_norm"),
    "abs_reductions": (ALLOWED_REDUCTIONS, "abs_{}"),
    "abs_norms": (ALLOWED_NORMS, "abs_{}_norm"),
}
_WORDS = {form.format(op): (field, op) for field, (ops, form) in _LISTS.items() for op in ops}


def _chosen(field: str, given: Iterable[str] | None, allowed: Iterable[str]) -> list[str]:
    names = [] if given is None else flat_texts(field, given)
    for name in names:
        if name not in allowed:
            raise SMDebugValueError(f"{field} cannot hold {name!r}. Use {', '.join(allowed)}.")
    return names


class ReductionConfig(JsonForm):
    """What is saved of a tensor.

    Args:
        reductions, abs_reductions: Names from ALLOWED_REDUCTIONS. The first list applies to the
            values, and the second to their absolute values.
        norms, abs_norms: The same for ALLOWED_NORMS.
        save_raw_tensor: Also save all of the tensor's values.
        save_shape: Save the shape, even if nothing else is saved.

    Example:
        >>> config = ReductionConfig(reductions=["mean"], abs_reductions=["max"], norms=["l2"])
        >>> ReductionConfig.from_json(config.to_json()) == config
        True
    """

    def __init__(
        self,
        reductions: Iterable[str] | None = None,
        abs_reductions: Iterable[str] | None = None,
        norms: Iterable[str] | None = None,
        abs_norms: Iterable[str] | None = None,
        save_raw_tensor: bool = False,
        save_shape: bool = False,
    ) -> None:
        self.reductions = _chosen("reductions", reductions, ALLOWED_REDUCTIONS)
        self.abs_reductions = _chosen("abs_reductions", abs_reductions, ALLOWED_REDUCTIONS)
        self.norms = _chosen("norms", norms, ALLOWED_NORMS)
        self.abs_norms = _chosen("abs_norms", abs_norms, ALLOWED_NORMS)
        for name, flag in (("save_raw_tensor", save_raw_tensor), ("save_shape", save_shape)):
            if not isinstance(flag, bool):
                raise SMDebugValueError(f"{name} must be True or False, not {flag!r}.")
        self.save_raw_tensor = save_raw_tensor
        self.save_shape = save_shape

    def to_json_dict(self) -> dict[str, Any]:
        words = [form.format(op) for key, (_, form) in _LISTS.items() for op in getattr(self, key)]
        return {
            "save_raw_tensor": self.save_raw_tensor,
            "reductions": ",".join(words),
            "save_shape": self.save_shape,
        }

    @classmethod
    def from_dict(cls, params: Mapping[str, Any] | None) -> Self | None:
        if params is None:
            return None
        config = cls(
            save_raw_tensor=as_dict("params", params).get("save_raw_tensor", False),
            save_shape=params.get("save_shape", False),
        )
        for word in _chosen("reductions", comma_list(params.get("reductions", "")), _WORDS):
            field, op = _WORDS[word]
            getattr(config, field).append(op)
        return config


def as_reduction_config(config: object) -> ReductionConfig | None:
    if isinstance(config, ReductionConfig | None):
        return config
    raise SMDebugTypeError(
        f"reduction_config must be a ReductionConfig of tensortap.smdebug, not {config!r:.80}."
    )
