"""The base classes of all rules, and the helpers that the built-in rules share."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import ClassVar

import numpy as np

from tensortap import _arguments as check
from tensortap._arguments import Progress, Regex, as_mode
from tensortap._errors import ArgumentError, NotFoundError, StorageError, TensortapError
from tensortap._finding import Finding
from tensortap._modes import ModeLike, modes
from tensortap._query.curve import Curve, Flags, Numbers, curves_by_worker
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial


class MissingDataError(TensortapError, LookupError):
    """Raised by a rule when the run lacks the data to check. The message says what to record.

    Example:
        >>> error = tt.rules.MissingDataError('large_bias needs the collection "biases".')
    """


Result = list[Finding] | MissingDataError
"""The findings of a rule, or the reason why it could not check the run."""


class Rule(ABC):
    """Looks for one kind of fault in a run. To write a rule, subclass this and define `check`.

    Example:
        >>> class LargeBias(tt.Rule):
        ...     def check(self, trial):
        ...         bias = trial.tensor("fc.bias")
        ...         for step in bias.steps():
        ...             if bias.reduction_value(step, "abs_max") > 10:
        ...                 yield self.finding(bias, step, "the bias is above 10.")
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
    return "bias" in tensor._key


class Inventory:
    """The tensors of a run, for rules that relate one tensor to another."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.tensors = [trial.tensor(name) for name in trial.tensor_names()]
        self.kinds = {tensor.kind for tensor in self.tensors}
        self.layers_with_parameters = {t.layer for t in self.of_kind("parameter", "gradient")}
        self._by_role = {(t.layer, t.call, t._key, t.kind): t for t in reversed(self.tensors)}
        self._trains_without_mode = trial._training_mode() is modes.GLOBAL

    def training_curves(self, tensor: Tensor) -> list[Curve]:
        """Return each worker's curve of the training steps, or else of the tensor's first mode."""
        if self._trains_without_mode and (curves := list(curves_by_worker(tensor, modes.GLOBAL))):
            return curves
        return list(curves_by_worker(tensor))

    def of_kind(self, *kinds: str) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.kind in kinds]

    def counterpart(self, tensor: Tensor, kind: str) -> Tensor | None:
        """Return the related tensor of another kind, such as the gradient of a parameter."""
        return self._by_role.get((tensor.layer, tensor.call, tensor._key, kind))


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
            elif field.name == "regex" and value is not None:
                check.regex(name, value)

    def _report(self, curve: Curve, row: int, message: str) -> Finding:
        return self.finding(
            curve.tensor, curve.step(row), message, mode=curve.mode, worker=curve.worker
        )


@dataclass(frozen=True, kw_only=True)
class CurveRule(BuiltInRule):
    """A rule that checks one curve at a time, so that `scan` can read the run once for all of them.

    A subclass sets `_needs` and `_collection`, and defines `_wants` and `_inspect`.
    """

    regex: Regex | None = None

    _needs: ClassVar[tuple[str, ...]]
    """The reductions that the rule reads."""
    _collection: ClassVar[str]
    """The collection that the user is told to record if no tensor fits the rule."""

    def check(self, trial: Trial) -> list[Finding]:
        (result,) = scan([self], Inventory(trial))
        if isinstance(result, MissingDataError):
            raise result
        return result

    @abstractmethod
    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        """Return whether to check this tensor. It is not called if the user gave a `regex`."""

    @abstractmethod
    def _inspect(self, curve: Curve, inventory: Inventory) -> Finding | None:
        """Return the fault that this curve shows, if any."""

    def _prepare(self, curve: Curve) -> Curve | None:
        """Return the steps to check, or None if the curve lacks the needed reductions."""
        has_all = all(name in curve.columns for name in self._needs)
        return curve.usable(*self._needs) if has_all else None

    def _conclude(self, findings: list[Finding], inventory: Inventory) -> list[Finding]:
        """Turn the earliest finding of each tensor into the rule's result."""
        return findings

    def _choose(self, inventory: Inventory) -> set[str]:
        if self.regex is not None:
            return set(inventory.trial.tensor_names(regex=self.regex))
        return {tensor.name for tensor in inventory.tensors if self._wants(tensor, inventory)}

    def _without_data(self, inventory: Inventory, chosen: set[str]) -> Result:
        """Return the rule's result for a run in which it could check no curve."""
        if chosen:
            return MissingDataError(
                f"{self.name} needs the reductions {', '.join(self._needs)} of {self._collection}."
                " Add them to the ReductionConfig, or record with the default one."
            )
        if self.regex is not None:
            return MissingDataError(
                f"no tensor matches the regex of {self.name}, {self.regex!r}."
                " `tensortap ls` lists the names."
            )
        if self._collection == "outputs" and "output" in inventory.kinds:
            return []  # The model has no such layer.
        return MissingDataError(
            f"{self.name} needs the collection {self._collection}. Add"
            f' "{self._collection}" to include_collections.'
        )


def scan(
    rules: Sequence[CurveRule], inventory: Inventory, progress: Progress | None = None
) -> list[Result]:
    """Return each rule's result. Each tensor is read once, and only one is in memory at a time."""
    chosen = [rule._choose(inventory) for rule in rules]
    found: list[dict[str, Finding]] = [{} for _ in rules]
    judged = [False] * len(rules)
    with np.errstate(all="ignore"):
        for done, tensor in enumerate(inventory.tensors, 1):
            readers = [i for i, names in enumerate(chosen) if tensor.name in names]
            for whole in inventory.training_curves(tensor) if readers else ():
                for i in readers:
                    curve = rules[i]._prepare(whole)
                    judged[i] |= curve is not None
                    if curve and (finding := rules[i]._inspect(curve, inventory)):
                        earlier = found[i].setdefault(tensor.name, finding)
                        if finding.step < earlier.step:
                            found[i][tensor.name] = finding
            if progress:
                progress(done, len(inventory.tensors))
        return [
            rule._conclude(list(findings.values()), inventory)
            if has_data
            else rule._without_data(inventory, names)
            for rule, names, findings, has_data in zip(rules, chosen, found, judged, strict=True)
        ]


def onset(bad: Flags, patience: int) -> int | None:
    """Return the row from which `bad` holds up to the last row, or None if that stretch is short.

    The stretch must have `patience` rows, or at least half of all rows.
    """
    good = np.flatnonzero(~bad)
    start = int(good[-1]) + 1 if len(good) else 0
    return start if len(bad) - start >= max(1, min(patience, len(bad) / 2)) else None


def mean_magnitude(curve: Curve) -> Numbers:
    """Average over the nonzero elements only, since an embedding's gradient is mostly zeros."""
    if "zeros" not in curve.columns or "l1" not in curve.columns:
        return curve["abs_mean"]
    mean: Numbers = curve["l1"] / np.maximum(curve["numel"] - curve["zeros"], 1)
    return mean


def reductions_at(
    tensor: Tensor, step: int, mode: modes, worker: str | None = None
) -> dict[str, float]:
    """Return the reductions at one step. The dict is empty if the record is missing or damaged."""
    try:
        return tensor.reduction_values(step, mode, worker)
    except (NotFoundError, StorageError):
        return {}


def mean_magnitude_at(tensor: Tensor, curve: Curve) -> float | None:
    """Return the mean magnitude of `tensor` at the last step of `curve`, if it was saved then."""
    place = curve.step(-1), curve.mode, curve.worker
    numbers = reductions_at(tensor, *place)
    if "l1" not in numbers or (shape := tensor._describe(*place).shape) is None:
        return numbers.get("abs_mean")
    return numbers["l1"] / max(math.prod(shape) - numbers.get("zeros", 0), 1)
