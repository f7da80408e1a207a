"""The first harmful NaN or Inf."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._rule import MissingDataError
from tensortap._text import printable
from tensortap.rules._base import CurveRule
from tensortap.rules._curve import Curve, numbers_at
from tensortap.rules._survey import Survey, is_loss


@dataclass(frozen=True, kw_only=True)
class Nonfinite(CurveRule):
    """The watch's finding; without one, the first saved step that a NaN or Inf has harmed."""

    _needs = ("isnan", "isinf")
    _collection = "gradients"

    def _wants(self, tensor: Tensor, survey: Survey) -> bool:
        return tensor.kind in ("parameter", "gradient") or is_loss(tensor)

    def _prepare(self, curve: Curve) -> Curve | None:
        return curve if all(name in curve.columns for name in self._needs) else None

    def _inspect(self, curve: Curve, survey: Survey) -> Finding | None:
        bad = curve["isnan"] > 0
        if curve.tensor.kind != "parameter":  # A parameter may hold a mask.
            bad |= curve["isinf"] > 0
        if curve.tensor.kind == "gradient":
            bad &= ~(curve["loss_scale"] > 1)  # The scaler skips such a step.
        return self._report(curve, int(np.argmax(bad)), "") if bad.any() else None

    def _watched(self, survey: Survey) -> Finding | None:
        return survey.trial.first_nonfinite() if self.regex is None else None

    def _choose(self, survey: Survey) -> set[str]:
        return set() if self._watched(survey) else super()._choose(survey)

    def _unjudged(self, survey: Survey, chosen: set[str]) -> list[Finding] | MissingDataError:
        watched = self._watched(survey)
        return [watched] if watched else super()._unjudged(survey, chosen)

    def _conclude(self, findings: list[Finding], survey: Survey) -> list[Finding]:
        if not findings:
            return []
        trial = survey.trial
        first = min(findings, key=lambda finding: trial.global_step(finding.mode, finding.step))
        step, mode, worker = first.step, first.mode, first.worker
        for name in trial.tensor_names(step=step, mode=mode, regex=self.regex):
            tensor = trial.tensor(name)
            counts = numbers_at(tensor, step, mode, worker)
            # An Inf elsewhere may be a mask.
            if counts.get("isnan") or name == first.tensor:
                return [self._describe(tensor, step, mode, worker, counts)]
        return []

    def _describe(
        self, tensor: Tensor, step: int, mode: modes, worker: str | None, counts: dict[str, float]
    ) -> Finding:
        message = (
            f"{printable(tensor.name)} holds {counts.get('isnan', 0):.0f} NaN and"
            f" {counts.get('isinf', 0):.0f} Inf at {mode.name.lower()} step {step}, the first saved"
            " step with any. They may have been made earlier. Record with watch=True to learn"
            " which layer makes them."
        )
        return self.finding(tensor, step, message, mode=mode, worker=worker)
