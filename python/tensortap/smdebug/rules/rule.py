"""The base class of the rules that users write for smdebug."""

import abc
import logging
from collections.abc import Iterable

from tensortap.smdebug.analysis.utils import no_refresh
from tensortap.smdebug.exceptions import RuleEvaluationConditionMet, SMDebugNotImplementedError
from tensortap.smdebug.rules.req_tensors import RequiredTensors
from tensortap.smdebug.trials.trial import Trial

__all__ = ["Rule"]


class Rule(abc.ABC):
    """Checks one step at a time. Define `invoke_at_step`, and optionally `set_required_tensors`.

    Args:
        base_trial: The run to check.
        action_str: Must be empty, since tensortap does not run smdebug's actions.
        other_trials: Further runs that the rule reads.

    Example:
        >>> class LargeLoss(Rule):
        ...     def invoke_at_step(self, step):
        ...         return self.base_trial.tensor("loss").value(step) > 1000
        >>> LargeLoss(smd.create_trial("runs/a")).invoke(0)
    """

    def __init__(
        self, base_trial: Trial, action_str: str = "", other_trials: Iterable[Trial] | None = None
    ) -> None:
        if action_str and str(action_str).strip() not in ("", "[]"):
            raise SMDebugNotImplementedError(
                f"action_str is {action_str!r}, but actions call SageMaker and other services, "
                "which tensortap does not. Pass '', and catch RuleEvaluationConditionMet."
            )
        self.base_trial = base_trial
        self.other_trials = None if other_trials is None else list(other_trials)
        self.trials = [base_trial, *(self.other_trials or ())]
        self.req_tensors = RequiredTensors(base_trial, self.other_trials)
        self.rule_name = type(self).__name__
        self.logger = logging.getLogger("tensortap.smdebug")

    def set_required_tensors(self, step: int) -> None:  # noqa: B027
        """Add the tensors that `invoke_at_step` will read to `self.req_tensors`.

        Args:
            step: The global step that is about to be checked.
        """

    @abc.abstractmethod
    def invoke_at_step(self, step: int) -> object:
        """Return whether the rule's condition is met.

        Args:
            step: The global step to check.
        """

    def invoke(self, step: int) -> None:
        """Wait for a step, and raise RuleEvaluationConditionMet if it meets the condition.

        Args:
            step: The global step to check.
        """
        self.base_trial.wait_for_steps([step])
        with no_refresh(self.trials):
            self.req_tensors.clear()
            self.set_required_tensors(step)
            self.req_tensors.fetch()
            is_met = self.invoke_at_step(step)
        if is_met:
            raise RuleEvaluationConditionMet(self.rule_name, step)
