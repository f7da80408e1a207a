"""What the watch and the rules report."""

from dataclasses import dataclass

from tensortap import _html
from tensortap._modes import modes


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A fault that the watch or a rule found. `str(finding)` is its message.

    Args:
        rule: The name of the rule. That of an incident is "nonfinite", "spike" or "manual".
        step: The step of `mode` at which the fault began.
        tensor: The name of the faulty tensor, or None for a fault of the whole run.
        message: What happened, and what to do about it.
        mode: The mode of the step.
        worker: The worker that showed the fault, if known.
        layer: The layer to which the tensor belongs, if any.
        call: Which call of that layer within the step, counted from 0.
        phase: The part of the step that made the NaN or the spike, if the watch can tell.

    Example:
        >>> for finding in trial.check():
        ...     print(finding.rule, finding.step, finding.tensor)
    """

    rule: str
    step: int
    tensor: str | None
    message: str
    mode: modes = modes.TRAIN
    worker: str | None = None
    layer: str | None = None
    call: int | None = None
    phase: str | None = None

    def __str__(self) -> str:
        return self.message

    def _repr_html_(self) -> str:
        return _html.section(Findings([self])._table())


class Findings(list[Finding]):
    """A list that a notebook shows as a table."""

    def _repr_html_(self) -> str:
        return _html.section(self._table() if self else _html.paragraph("No findings."))

    def _table(self) -> str:
        return _html.table(
            [
                {
                    "rule": one.rule,
                    "step": f"{one.mode.name.lower()} {one.step}",
                    "worker": None if one.worker == "worker_0" else one.worker,
                    "where": one.layer or one.tensor,
                    "message": one.message,
                }
                for one in self
            ]
        )
