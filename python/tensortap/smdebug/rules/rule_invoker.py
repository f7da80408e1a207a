"""Runs a rule over the steps of its trial."""

import itertools

from tensortap.smdebug.exceptions import (
    RuleEvaluationConditionMet,
    StepUnavailable,
    TensorUnavailable,
    TensorUnavailableForStep,
)
from tensortap.smdebug.rules.rule import Rule

__all__ = ["invoke_rule"]


def invoke_rule(
    rule_obj: Rule,
    start_step: int | None = 0,
    end_step: int | None = None,
    raise_eval_cond: bool = False,
) -> None:
    """Invoke a rule at each global step. Raises NoMoreData if the run ends before `end_step`.

    Args:
        rule_obj: The rule.
        start_step: The first step.
        end_step: Stop before this step. By default, go on until the run ends.
        raise_eval_cond: Raise RuleEvaluationConditionMet, rather than log it and go on.

    Example:
        >>> class Never(Rule):
        ...     def invoke_at_step(self, step):
        ...         return False
        >>> invoke_rule(Never(smd.create_trial("runs/a")), end_step=3)
    """
    first = start_step or 0
    for step in itertools.count(first) if end_step is None else range(first, end_step):
        try:
            rule_obj.invoke(step)
        except (StepUnavailable, TensorUnavailable, TensorUnavailableForStep) as missing:
            rule_obj.logger.debug("%s", missing)
        except RuleEvaluationConditionMet as hit:
            if raise_eval_cond:
                raise
            rule_obj.logger.debug("%s", hit)
            if hit.end_of_rule:
                return
