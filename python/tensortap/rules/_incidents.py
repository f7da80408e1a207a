"""Rules that report the incidents which were stored while the run was recorded."""

from __future__ import annotations

from dataclasses import dataclass

from tensortap._finding import Finding
from tensortap.rules._base import BuiltInRule, Inventory


@dataclass(frozen=True, kw_only=True)
class _StoredIncidents(BuiltInRule):
    def _check(self, inventory: Inventory) -> list[Finding]:
        return [one for one in inventory.trial.incidents() if one.rule == self.name]


@dataclass(frozen=True, kw_only=True)
class Spike(_StoredIncidents):
    """Reports each spike of the loss or the gradient norm that the watch found.

    Example:
        >>> findings = trial.check(tt.rules.Spike())
    """


@dataclass(frozen=True, kw_only=True)
class Manual(_StoredIncidents):
    """Reports each incident that the program gave to `hook.report_incident`.

    Example:
        >>> findings = trial.check(tt.rules.Manual())
    """
