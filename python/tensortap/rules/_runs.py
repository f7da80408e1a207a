"""Rules about a run as a whole."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensortap._arguments import PathLike, Regex
from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.pairs import Tolerance, as_trial, first_difference, pair_tensors, shared_rows
from tensortap._query.trial import Trial
from tensortap._text import counted, printable
from tensortap.rules._base import BuiltInRule, MissingDataError


@dataclass(frozen=True, kw_only=True)
class StalledTraining(BuiltInRule):
    """Finds a live run that has stopped ending steps, or a run whose process has died.

    Args:
        threshold: How many seconds a live run may go without ending a step.

    Example:
        >>> findings = trial.check(tt.rules.StalledTraining(threshold=600))
    """

    threshold: float = 1800.0

    def check(self, trial: Trial) -> list[Finding]:
        state = trial._run.state()
        if state == "finished":
            return []
        if state == "dead":
            fault = "its process ended without closing the hook"
            advice = "Look in its log for a crash, a kill or a lack of memory."
        else:
            # Every step writes its end to the files, so their age tells when the last one ended.
            files = [*trial.path.glob("*.tensortap")] or [trial.path, *trial.path.glob("index/*")]
            written = max(file.stat().st_mtime for file in files)
            if (idle := time.time() - written) <= self.threshold:
                return []
            fault = f"its process is alive, but has ended no step for {idle:,.0f} s"
            advice = "Look for a stuck data loader, or for a rank that waits for another."
        last = trial._step_count(modes.GLOBAL) - 1
        if last < 0:
            return [self.finding(None, 0, f"training never ended a step: {fault}. {advice}")]
        mode, step = trial.mode(last), trial.mode_step(last)
        message = f"training stopped after {mode.name.lower()} step {step}: {fault}. {advice}"
        return [self.finding(None, step, message, mode=mode)]


@dataclass(frozen=True)
class SimilarAcrossRuns(BuiltInRule):
    """Finds a parameter or loss that changes, yet equals that of another run at every shared step.

    This shows that a new seed or setting had no effect. `tensortap.diff` finds differences instead.

    Args:
        other: The other run, as a Trial or a folder.
        rtol, atol: The relative and the absolute tolerance, as in `numpy.isclose`.
        regex: Check the tensors that match this pattern, in place of the rule's own choice.

    Example:
        >>> findings = trial.check(tt.rules.SimilarAcrossRuns("runs/b"))
    """

    other: Trial | PathLike
    rtol: float = field(default=1e-5, kw_only=True)
    atol: float = field(default=1e-8, kw_only=True)
    regex: Regex | None = field(default=None, kw_only=True)

    def check(self, trial: Trial) -> Iterator[Finding]:
        other = as_trial("other", self.other)
        named = None if self.regex is None else set(trial.tensor_names(regex=self.regex))
        can_tell = False
        for pair in pair_tensors(trial, other).pairs:
            is_default = pair.a.kind == "parameter" or pair.a._is_loss
            if not (is_default if named is None else pair.a.name in named):
                continue
            rows = shared_rows(pair)
            can_tell |= len(rows.step) > 1
            # A frozen layer is expected to be equal in both runs.
            moves = any((column[1:] != column[:-1]).any() for column in rows.a.values())
            if moves and first_difference(pair, rows, Tolerance(self.rtol, self.atol)) is None:
                mode, step = rows.place(0)
                yield self.finding(
                    pair.a,
                    step,
                    f"{printable(pair.a.name)} has been the same as in"
                    f" {printable(str(other.path))} since {mode.name.lower()} step {step}, at all"
                    f" {counted(len(rows.step), 'shared step')}. If the runs should differ, check"
                    " that the seed or the setting reaches the model.",
                    mode=mode,
                    worker=pair.worker_a,
                )
        if not can_tell:
            raise MissingDataError(
                f"{self.name} needs a parameter or a loss that both runs saved at two steps or"
                " more. Record both with the same save_config."
            )
