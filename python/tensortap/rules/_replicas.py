"""The rule for ranks whose copies of a model have drifted apart."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from tensortap._finding import Finding
from tensortap._query.table import Flags, Numbers
from tensortap._query.tensor import Tensor
from tensortap._text import printable
from tensortap.rules._base import BuiltInRule, Inventory, MissingDataError, NoSubject
from tensortap.rules._unchanged import STATISTICS, statistics_at

# Two processors may add the same numbers in different orders. The extremes are exact on any.
_TOLERANCE = 2e-5


def _differ(a: Numbers, b: Numbers) -> Flags:
    """Each has a row for each of STATISTICS."""
    low, high, _, l2 = np.abs(a - b)
    differ: Flags = (low > 0) | (high > 0) | (l2 > _TOLERANCE * a[-1])
    return differ


@dataclass(frozen=True, kw_only=True)
class ReplicasDiverged(BuiltInRule):
    """Finds data-parallel ranks whose parameters should be equal, but are not.

    Example:
        >>> findings = trial.check(tt.rules.ReplicasDiverged())
    """

    def _check(self, inventory: Inventory) -> list[Finding]:
        if len(inventory.workers) < 2:
            return NoSubject("the run has one worker")
        if not (parameters := inventory.of_kind("parameter")):
            raise MissingDataError(f'{self.name} needs the collection "weights".')
        mode, (reference, *others) = inventory.training_mode, inventory.workers
        names = [one.name for one in parameters]
        steps = inventory.steps_of(names[0], mode, reference)
        of_reference: dict[int, Numbers] = {}

        def compare(worker: str, step: int) -> tuple[Flags, Flags]:
            if step not in of_reference:
                of_reference[step] = statistics_at(inventory, names, step, reference)
            ours, theirs = of_reference[step], statistics_at(inventory, names, step, worker)
            return _differ(ours, theirs), np.isfinite(ours[-1] + theirs[-1])

        has_compared = False
        for worker in others:
            shared = np.intersect1d(steps, inventory.steps_of(names[0], mode, worker))
            if not len(shared):
                continue
            first, last = int(shared[0]), int(shared[-1])
            at_first, in_both = inventory.keep(
                ("replicas", worker), partial(compare, worker, first)
            )
            # Without DDP, the run does not say what is a copy. Shards differ from the start.
            began_equal = bool(in_both.any() and not at_first.any())
            has_compared |= began_equal
            for row in np.flatnonzero(compare(worker, last)[0]).tolist():
                ours, theirs = (
                    parameters[row]._placement(last, mode, w) for w in (reference, worker)
                )
                is_known = ours is not None and ours[1] > 0
                if ours == theirs and (is_known or began_equal):
                    return [self._describe(parameters[row], worker, is_known, inventory)]
        return [] if has_compared else NoSubject("the workers seem to hold shards, not copies")

    def _describe(
        self, parameter: Tensor, worker: str, is_known: bool, inventory: Inventory
    ) -> Finding:
        mode, reference = inventory.training_mode, inventory.workers[0]
        tables = [
            inventory.query([parameter.name], mode, one).table() for one in (reference, worker)
        ]
        steps = np.intersect1d(tables[0]._steps, tables[1]._steps)
        shared = (table._at(np.isin(table._steps, steps))._load(STATISTICS) for table in tables)
        ours, theirs = (np.array([table[name][0] for name in STATISTICS]) for table in shared)
        equal = np.flatnonzero(~_differ(ours, theirs))
        step = int(steps[min(equal[-1] + 1, len(steps) - 1) if len(equal) else 0])
        advice = (
            "Call the DistributedDataParallel wrapper and not its module, leave no_sync() before"
            " each update, and give all ranks the same learning rate and the same clipping."
            if is_known
            else "If the ranks should train one model, wrap it in DistributedDataParallel, and call"
            " that wrapper."
        )
        message = (
            f"the ranks' models have differed since {mode.name.lower()} step {step}: at step"
            f" {steps[-1]}, {printable(parameter.name)} has the norm {ours[-1, -1]:.7g} on"
            f" {reference}, and {theirs[-1, -1]:.7g} on {worker}. {advice}"
        )
        return self.finding(parameter, step, message, mode=mode, worker=worker)
