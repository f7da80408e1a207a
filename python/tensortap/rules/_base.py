"""The base classes of all rules, and the helpers that the built-in rules share."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, TypeVar

import numpy as np

from tensortap import _arguments as check
from tensortap._arguments import as_mode
from tensortap._errors import ArgumentError, DamagedValueError, NotFoundError, TensortapError
from tensortap._finding import Finding
from tensortap._modes import ModeLike, modes
from tensortap._query.table import Query
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._text import printable

T = TypeVar("T")


class MissingDataError(TensortapError, LookupError):
    """Raised by a rule when the run lacks the data to check. The message says what to record.

    Example:
        >>> error = tt.rules.MissingDataError('large_bias needs the collection "biases".')
    """


class NoSubject(list[Finding]):
    """No findings, because the run has nothing of the kind that the rule checks. It is no error."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason


Result = list[Finding] | MissingDataError
"""The findings of a rule, or the reason why it could not check the run."""


class Rule(ABC):
    """Looks for one kind of fault in a run. To write a rule, subclass this and define `check`.

    Example:
        >>> class LargeBias(tt.Rule):
        ...     def check(self, trial):
        ...         table = trial.table(collection="biases")
        ...         for name, large in zip(table.names, table["abs_max"] > 10):
        ...             if large.any():
        ...                 step = table.steps[large.argmax()]
        ...                 yield self.finding(trial.tensor(name), step, "it is above 10.")
        >>> trial.check(LargeBias())
        []
    """

    name: ClassVar[str]
    """The name in findings. By default, it is the class's name in snake case."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    @abstractmethod
    def check(self, trial: Trial) -> Iterable[Finding]:
        """Yield or return the findings. Raise `MissingDataError` if the run lacks the data.

        Args:
            trial: The run to check.
        """

    def finding(
        self,
        tensor: Tensor | None,
        step: int,
        message: str,
        *,
        mode: ModeLike = modes.TRAIN,
        worker: str | None = None,
    ) -> Finding:
        """Make a finding of this rule.

        Args:
            tensor: The faulty tensor, or None for a fault of the whole run.
            step: The step at which the fault began.
            message: What happened, and what to do about it.
            mode: The mode in which `step` is counted.
            worker: The worker that showed the fault.
        """
        if tensor is not None and not hasattr(tensor, "layer"):
            check.refuse("tensor", "None or what trial.tensor(name) returns", tensor)
        return Finding(
            rule=self.name,
            step=check.integer("step", step),
            tensor=tensor.name if tensor else None,
            message=check.text("message", message),
            mode=as_mode(mode),
            worker=worker,
            layer=tensor.layer if tensor else None,
            call=tensor.call if tensor else None,
        )


def is_bias(tensor: Tensor) -> bool:
    """Return whether this is a bias, or the gradient or update of one."""
    return "bias" in tensor._key or tensor._key == "beta"  # That is the bias of a norm in Keras.


class Inventory:
    """The tensors of a run, for rules that relate one tensor to another.

    While a live run is followed, one inventory is used for as long as its tensors stay the same.
    """

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.workers = trial.workers()
        # What the rules read ends here. It comes first, so that the lists below lack none of that.
        self.cursor = trial._run.cursor()
        self.training_mode = trial._training_mode()
        self.tensors = [trial.tensor(name) for name in trial.tensor_names()]
        self.by_name = {tensor.name: tensor for tensor in self.tensors}
        self.kinds = {tensor.kind for tensor in self.tensors}
        self.layers_with_parameters = {t.layer for t in self.of_kind("parameter", "gradient")}
        self._by_role = {(t.layer, t.call, t._key, t.kind): t for t in reversed(self.tensors)}
        self._kept: dict[Hashable, Any] = {}

    @cached_property
    def trainable(self) -> list[Tensor]:
        """The parameters that are known to have required a gradient."""
        return [one for one in self.of_kind("parameter") if one._reader.is_trainable()]

    @cached_property
    def optimized(self) -> set[str]:
        """The names of those that a registered optimizer has updated."""
        return {one.name for one in self.of_kind("parameter") if one._reader.is_optimized()}

    def query(self, names: Sequence[str], mode: modes, worker: str | None = None) -> Query:
        """Here GLOBAL means the steps that ran without a mode."""
        return Query(self.trial._run, names, mode, self.cursor, worker, is_exact_mode=True)

    def keep(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gave when it was first called with this key."""
        if key not in self._kept:
            self._kept[key] = make()
        kept: T = self._kept[key]
        return kept

    def of_kind(self, *kinds: str) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.kind in kinds]

    def after(self, tensor: Tensor) -> list[Tensor]:
        """Return the tensors that come later in execution order."""
        return self.tensors[list(self.by_name).index(tensor.name) + 1 :]

    def steps_of(self, name: str, mode: modes, worker: str | None = None) -> list[int]:
        """Return a tensor's saved steps. While a run is followed, it looks only for new ones."""
        cursor, steps = self._kept.get(("steps", name, mode, worker), (None, []))
        if cursor is not self.cursor:
            new = replace(self.query([name], mode, worker), after=cursor).table().steps
            is_late = steps and new and new[0] <= steps[-1]
            steps = sorted({*steps, *new}) if is_late else steps + new
            self._kept["steps", name, mode, worker] = self.cursor, steps
        return list(steps)

    def named(self, regex: check.Regex) -> list[Tensor]:
        names = self.keep(("named", regex), lambda: self.trial.tensor_names(regex=regex))
        return [self.by_name[name] for name in names if name in self.by_name]

    def counterpart(self, tensor: Tensor, kind: str) -> Tensor | None:
        """Return the related tensor of another kind, such as the gradient of a parameter."""
        return self._by_role.get((tensor.layer, tensor.call, tensor._key, kind))


@dataclass(frozen=True)
class Subject:
    """A tensor of one worker in one mode, which a rule checks."""

    tensor: Tensor
    mode: modes
    worker: str

    @property
    def label(self) -> str:
        return printable(self.tensor.name)

    def when(self, step: int) -> str:
        return f"{self.mode.name.lower()} step {step}"


@dataclass(frozen=True, kw_only=True)
class BuiltInRule(Rule):
    """A rule whose arguments are dataclass fields. Each must have its default's type."""

    _fractions: ClassVar[tuple[str, ...]] = ()
    """The arguments that must lie between 0 and 1."""

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = f"{field.name} of {self.name}", getattr(self, field.name)
            if isinstance(field.default, bool):
                check.flag(name, value)
            elif isinstance(field.default, int):
                object.__setattr__(self, field.name, check.integer(name, value))
                if value < 1:
                    raise ArgumentError(f"{name} must be at least 1, not {value}.")
            elif isinstance(field.default, float):
                if isinstance(value, bool) or not isinstance(value, Real):
                    check.refuse(name, "a number", value)
                if math.isnan(value) or value < 0:
                    raise ArgumentError(f"{name} must be 0 or more, not {value}.")
                if field.name in self._fractions and float(value) > 1:
                    raise ArgumentError(f"{name} is a share from 0 to 1, not {value}.")
            elif field.name.endswith("regex") and value is not None:
                check.regex(name, value)

    def check(self, trial: Trial) -> Iterable[Finding]:
        return self._check(Inventory(trial))

    @abstractmethod
    def _check(self, inventory: Inventory) -> list[Finding]:
        """Like `check`. The rules of one check share the inventory, and what they keep in it."""

    def _report(self, subject: Subject, step: int, message: str) -> Finding:
        return self.finding(subject.tensor, step, message, mode=subject.mode, worker=subject.worker)


def has_lasted(length: Any, count: Any, patience: int) -> Any:
    """Return whether a fault in the last `length` of `count` saved steps is worth a finding.

    It must last for `patience` steps, or for at least half of them all.
    """
    return length >= np.maximum(1, np.minimum(patience, count / 2))


def reductions_at(
    tensor: Tensor, step: int, mode: modes, worker: str | None = None
) -> dict[str, float]:
    """Return the reductions at one step. The dict is empty if the record is missing or damaged."""
    try:
        return tensor.reduction_values(step, mode, worker)
    except (NotFoundError, DamagedValueError):
        return {}


def mean_magnitude_at(tensor: Tensor, step: int, mode: modes, worker: str) -> float | None:
    """Average over the nonzero elements only, since an embedding's gradient is mostly zeros."""
    numbers = reductions_at(tensor, step, mode, worker)
    if "l1" not in numbers or (shape := tensor._describe(step, mode, worker).shape) is None:
        return numbers.get("abs_mean")
    return numbers["l1"] / max(math.prod(shape) - numbers.get("zeros", 0), 1)
