"""What the built-in rules share: checked arguments, and one pass over the run for all of them."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import ClassVar

import numpy as np

from tensortap import _arguments as check
from tensortap._arguments import Regex
from tensortap._errors import ArgumentError
from tensortap._finding import Finding
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._rule import MissingDataError, Rule
from tensortap.rules._curve import Curve
from tensortap.rules._survey import Survey

Progress = Callable[[int, int], None]


@dataclass(frozen=True, kw_only=True)
class BuiltInRule(Rule):
    """Checks each argument by the type of its default."""

    _shares: ClassVar[tuple[str, ...]] = ()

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
                if field.name in self._shares and float(value) > 1:
                    raise ArgumentError(f"{name} is a share from 0 to 1, not {value}.")
            elif field.name == "regex" and value is not None:
                check.regex(name, value)

    def _report(self, curve: Curve, row: int, message: str) -> Finding:
        return self.finding(
            curve.tensor, curve.step(row), message, mode=curve.mode, worker=curve.worker
        )


@dataclass(frozen=True, kw_only=True)
class CurveRule(BuiltInRule):
    """Judges tensors one by one. `regex` replaces the rule's own choice of them."""

    regex: Regex | None = None

    _needs: ClassVar[tuple[str, ...]]
    _collection: ClassVar[str]

    def check(self, trial: Trial) -> list[Finding]:
        (result,) = scan([self], Survey(trial))
        if isinstance(result, MissingDataError):
            raise result
        return result

    @abstractmethod
    def _wants(self, tensor: Tensor, survey: Survey) -> bool: ...

    @abstractmethod
    def _inspect(self, curve: Curve, survey: Survey) -> Finding | None: ...

    def _prepare(self, curve: Curve) -> Curve | None:
        """The steps to judge, or None if the reductions are not there."""
        has_all = all(name in curve.columns for name in self._needs)
        return curve.sound(self._needs) if has_all else None

    def _conclude(self, findings: list[Finding], survey: Survey) -> list[Finding]:
        return findings

    def _choose(self, survey: Survey) -> set[str]:
        if self.regex is not None:
            return set(survey.trial.tensor_names(regex=self.regex))
        return {tensor.name for tensor in survey.tensors if self._wants(tensor, survey)}

    def _unjudged(self, survey: Survey, chosen: set[str]) -> list[Finding] | MissingDataError:
        """The result when no curve could be read."""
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
        if self._collection == "outputs" and "output" in survey.kinds:
            return []  # The model has no such layer.
        return MissingDataError(
            f"{self.name} needs the collection {self._collection}. Add"
            f' "{self._collection}" to include_collections.'
        )


def scan(
    rules: Sequence[CurveRule], survey: Survey, progress: Progress | None = None
) -> list[list[Finding] | MissingDataError]:
    """Each rule's result. Every curve is read once, and only one is held at a time."""
    chosen = [rule._choose(survey) for rule in rules]
    found: list[dict[str, Finding]] = [{} for _ in rules]
    judged = [False] * len(rules)
    with np.errstate(all="ignore"):
        for done, tensor in enumerate(survey.tensors, 1):
            readers = [i for i, names in enumerate(chosen) if tensor.name in names]
            for whole in survey.curves_of(tensor) if readers else ():
                for i in readers:
                    curve = rules[i]._prepare(whole)
                    judged[i] |= curve is not None
                    if curve and (finding := rules[i]._inspect(curve, survey)):
                        earlier = found[i].setdefault(tensor.name, finding)
                        if finding.step < earlier.step:
                            found[i][tensor.name] = finding
            if progress:
                progress(done, len(survey.tensors))
        return [
            rule._conclude(list(findings.values()), survey)
            if has_data
            else rule._unjudged(survey, names)
            for rule, names, findings, has_data in zip(rules, chosen, found, judged, strict=True)
        ]
