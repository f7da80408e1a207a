"""Rules about a run as a whole."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tensortap._arguments import PathLike, Regex, Url
from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.pairs import Pair, Tolerance, as_trial, compare, pair_tensors, shared_steps
from tensortap._query.table import Numbers
from tensortap._query.trial import Trial
from tensortap._text import counted, printable
from tensortap.rules._base import BuiltInRule, Inventory, MissingDataError


@dataclass(frozen=True, kw_only=True)
class StalledTraining(BuiltInRule):
    """Finds a live run that has stopped ending steps, or a run whose process has died.

    Args:
        threshold: How many seconds a live run may go without ending a step.

    Example:
        >>> findings = trial.check(tt.rules.StalledTraining(threshold=600))
    """

    threshold: float = 1800.0

    def _check(self, inventory: Inventory) -> list[Finding]:
        trial = inventory.trial
        state = trial._run.state()
        if state == "finished":
            return []
        if state == "dead" and isinstance(trial.path, Url):
            fault = "it did not close the hook, and no longer renews its heartbeat in the bucket"
            advice = "Look in its log for a crash, a kill, a lack of memory or a network outage."
        elif state == "dead":
            fault = "its process ended without closing the hook"
            advice = "Look in its log for a crash, a kill or a lack of memory."
        else:
            # Every step writes its end to the files, so their age tells when the last one ended.
            if (idle := time.time() - trial._run.last_write_time()) <= self.threshold:
                return []
            fault = f"its process is alive, but has ended no step for {idle:,.0f} s"
            advice = "Look for a stuck data loader, or for a rank that waits for another."
        last = trial._run.step_count(modes.GLOBAL.value) - 1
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

    def _check(self, inventory: Inventory) -> list[Finding]:
        trial, other = inventory.trial, as_trial("other", self.other)
        named = None if self.regex is None else set(trial.tensor_names(regex=self.regex))
        pairs = [
            pair
            for pair in pair_tensors(trial, other).pairs
            if (
                pair.a.kind == "parameter" or pair.a._is_loss
                if named is None
                else pair.a.name in named
            )
        ]
        tolerance = Tolerance(self.rtol, self.atol)
        counts: Counter[Pair] = Counter()
        firsts: dict[Pair, tuple[modes, int, Numbers]] = {}
        moving, differing = set(), set()
        for part in shared_steps(trial, other, pairs):
            suspects = part.suspects(tolerance)
            for row in np.flatnonzero(part.both.any(axis=1)).tolist():
                pair, kept = part.pairs[row], part.both[row]
                steps = part.a._steps[kept]
                counts[pair] += len(steps)
                numbers = np.array(
                    [part.a[name][row, kept] for name in ("numel", *part.reductions)]
                )
                first = firsts.setdefault(pair, (part.mode, int(steps[0]), numbers[:, :1].copy()))[
                    2
                ]
                # A frozen layer is expected to be equal in both runs.
                if first.shape[0] != len(numbers) or (np.abs(numbers - first) > 0).any():
                    moving.add(pair)
                if pair not in differing and any(
                    compare(pair, part.mode, step, tolerance)
                    for step in part.a._steps[suspects[row]].tolist()
                ):
                    differing.add(pair)
        if max(counts.values(), default=0) < 2:
            raise MissingDataError(
                f"{self.name} needs a parameter or a loss that both runs saved at two steps or"
                " more. Record both with the same save_config."
            )
        return [
            self._describe(pair, other, *firsts[pair][:2], counts[pair])
            for pair in pairs
            if pair in moving and pair not in differing
        ]

    def _describe(self, pair: Pair, other: Trial, mode: modes, step: int, count: int) -> Finding:
        return self.finding(
            pair.a,
            step,
            f"{printable(pair.a.name)} has been the same as in"
            f" {printable(str(other.path))} since {mode.name.lower()} step {step}, at all"
            f" {counted(count, 'shared step')}. If the runs should differ, check"
            " that the seed or the setting reaches the model.",
            mode=mode,
            worker=pair.worker_a,
        )
