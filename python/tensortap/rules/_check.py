"""Runs rules over a run, and groups the findings that share a cause."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeGuard

from tensortap import _arguments as check
from tensortap import _store
from tensortap import rules as built_in
from tensortap._errors import ArgumentError, ArgumentTypeError
from tensortap._finding import Finding
from tensortap._query.trial import Trial
from tensortap.rules._base import BuiltInRule, Inventory, MissingDataError, NoSubject, Result, Rule
from tensortap.rules._scan import Scan, TableRule

RuleLike = Rule | type[Rule] | str

BUILT_IN: dict[str, type[Rule]] = {
    member.name: member
    for member in (getattr(built_in, name) for name in built_in.__all__)
    if issubclass(member, Rule)
}


@dataclass(frozen=True)
class Outcome:
    findings: list[Finding]
    """Likely causes come before their effects."""
    ran: list[str]
    skipped: dict[str, MissingDataError]
    without_subject: dict[str, str]
    """Those of `ran` that found nothing to check, each with the reason."""


_INCIDENTS = ("nonfinite", "spike", "manual")


def identity(finding: Finding) -> Hashable:
    """A rule reports each tensor once, but each incident counts, however its message is revised."""
    if finding.rule == "manual":
        return finding.rule, finding.mode, finding.step, finding.message
    if finding.rule in _INCIDENTS:
        return finding.rule, finding.mode, finding.step
    return finding.rule, finding.tensor


def default_rules() -> list[Rule]:
    return [rule() for rule in BUILT_IN.values() if rule is not built_in.SimilarAcrossRuns]


def rule_class(name: str) -> type[Rule]:
    if name not in BUILT_IN:
        raise ArgumentError(
            f"there is no rule {name!r}.{_store.suggestion(name, list(BUILT_IN))}"
            f" The rules are {', '.join(BUILT_IN)}."
        )
    return BUILT_IN[name]


def check_trial(trial: Trial, rules: RuleLike | Iterable[RuleLike] | None) -> list[Finding]:
    """Implement `Trial.check`."""
    if rules is None:
        return Checker(trial, default_rules()).run().findings
    listed = rules if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]
    outcome = Checker(trial, [_as_rule(rule) for rule in listed]).run()
    if outcome.skipped:
        raise next(iter(outcome.skipped.values()))
    return outcome.findings


def _as_rule(rule: object) -> Rule:
    if isinstance(rule, str):
        rule = rule_class(check.text("a rule's name", rule))
    if rule is built_in.SimilarAcrossRuns:
        raise ArgumentError(
            "similar_across_runs needs the other run. Pass rules.SimilarAcrossRuns(path)."
        )
    if isinstance(rule, type) and issubclass(rule, Rule):
        rule = rule()
    if not isinstance(rule, Rule):
        check.refuse("each of rules", "a tensortap.Rule or a built-in rule's name", rule)
    return rule


class Checker:
    """Runs rules over a run. When it is run again, the built-in rules read only what is new."""

    def __init__(self, trial: Trial, rules: list[Rule]) -> None:
        self._trial, self._rules = trial, rules
        self._shared = [r for r in rules if _is_unchanged(r) and isinstance(r, TableRule)]
        self._scan = Scan(self._shared)
        self._inventory: Inventory | None = None

    def run(self, progress: check.Progress | None = None) -> Outcome:
        inventory = self._look_for_new_steps()
        scanned = self._scan.advance(inventory, progress)
        results = dict(zip(map(id, self._shared), scanned, strict=True))
        first: dict[Hashable, Finding] = {}
        ran, skipped, without_subject = [], {}, {}
        for rule in self._rules:
            result = results[id(rule)] if id(rule) in results else _run_alone(rule, inventory)
            if isinstance(result, MissingDataError):
                skipped[rule.name] = result
                continue
            ran.append(rule.name)
            if isinstance(result, NoSubject):
                without_subject[rule.name] = result.reason
            for finding in result:
                first.setdefault(identity(finding), finding)
        findings = [f for members in group(first.values()) for f in members]
        return Outcome(findings, ran, skipped, without_subject)

    def _look_for_new_steps(self) -> Inventory:
        if (earlier := self._inventory) is not None:
            self._trial._run.state()
            cursor = self._trial._run.cursor()
            if not cursor.extends(earlier.cursor):  # Steps that were checked have been replaced.
                self._scan = Scan(self._shared)
            elif cursor.tensor_changes == earlier.cursor.tensor_changes:
                earlier.cursor = cursor
                return earlier
        self._inventory = Inventory(self._trial)
        return self._inventory


def _is_unchanged(rule: Rule) -> TypeGuard[BuiltInRule]:
    """A subclass that overrides `check` must be called through that."""
    return isinstance(rule, BuiltInRule) and type(rule).check is BuiltInRule.check


def _run_alone(rule: Rule, inventory: Inventory) -> Result:
    try:
        result = (
            rule._check(inventory) if _is_unchanged(rule) else rule.check(inventory.trial) or ()
        )
        if isinstance(result, NoSubject):
            return result
        findings = list(result) if isinstance(result, Iterable) else [result]
    except MissingDataError as error:
        return error
    for finding in findings:
        if not isinstance(finding, Finding):
            raise ArgumentTypeError(
                f"{type(rule).__name__}.check gave a {type(finding).__name__}. It must yield"
                " findings: make each with self.finding(tensor, step, message)."
            )
    return findings


_NO_LEARNING = {"unchanged_tensor", "weight_update_ratio", "loss_not_decreasing"}
_NO_SIGNAL = {"vanishing_gradient", "all_zero", "tensor_variance", *_NO_LEARNING}
_BAD_LAYERS = {"dead_relu", "saturated_activation", *_NO_SIGNAL}

# For each rule, the other rules that its fault can set off. Causes are listed before their effects.
_EFFECTS: dict[str, set[str]] = {
    "training_in_eval_mode": {"loss_not_decreasing", "overfit", "overtraining"},
    "optimizer_never_stepped": {"no_gradient", *_NO_LEARNING},
    "gradients_not_cleared": {"spike", "attention_logits", "exploding_tensor", *_BAD_LAYERS},
    "no_gradient": {"all_zero", *_NO_LEARNING},
    "updates_round_away": _NO_LEARNING,
    "replicas_diverged": set(),
    "unnormalized_input": {"attention_logits", "exploding_tensor", *_BAD_LAYERS},
    "attention_logits": {"exploding_tensor", *_BAD_LAYERS},
    "nonfinite": {"attention_logits", "exploding_tensor", "stalled_training", *_BAD_LAYERS},
    "manual": set(),
    "spike": {
        "attention_logits",
        "exploding_tensor",
        "weight_update_ratio",
        "dead_relu",
        "saturated_activation",
    },
    "poor_weight_initialization": {"exploding_tensor", *_BAD_LAYERS},
    "exploding_tensor": _BAD_LAYERS,
    "dead_relu": _NO_SIGNAL,
    "saturated_activation": _NO_SIGNAL,
    "all_zero": {"vanishing_gradient", "tensor_variance", *_NO_LEARNING},
    "vanishing_gradient": {"tensor_variance", *_NO_LEARNING},
    "tensor_variance": {"loss_not_decreasing"},
    "class_imbalance": {"confusion"},
    "weight_update_ratio": {"unchanged_tensor", "loss_not_decreasing"},
    "unchanged_tensor": {"loss_not_decreasing"},
    "overfit": {"overtraining"},
}
_RANKS = {rule: rank for rank, rule in enumerate(_EFFECTS)}

# These effects can have an earlier step than their cause. loss_not_decreasing reports the first
# step, overtraining reports the best validation, and values grow before they become NaN.
_REPORTED_EARLY = {"loss_not_decreasing", "overtraining"}
_LEADS_TO_NAN = {"exploding_tensor", "tensor_variance", "weight_update_ratio"}


def _explains(cause: Finding, effect: Finding) -> bool:
    if effect.rule not in _EFFECTS.get(cause.rule, ()):
        return False
    if effect.rule in _REPORTED_EARLY or (
        cause.rule == "nonfinite" and effect.rule in _LEADS_TO_NAN
    ):
        return True
    return effect.mode is cause.mode and effect.step >= cause.step


def _belongs(finding: Finding, first: Finding) -> bool:
    is_repeat = first.rule == finding.rule and finding.rule not in _INCIDENTS
    return is_repeat or _explains(first, finding)


def _by_rank(findings: list[Finding]) -> list[Finding]:
    incidents = (one.step for one in findings if one.rule in ("nonfinite", "spike"))
    first_incident = min(incidents, default=math.inf)

    def rank(finding: Finding) -> tuple[float, int]:
        # Attention logits that grow only after an incident are its effect.
        if finding.rule == "attention_logits" and finding.step > first_incident:
            return _RANKS["spike"] + 0.5, finding.step
        return _RANKS.get(finding.rule, len(_RANKS)), finding.step

    return sorted(findings, key=rank)


def group(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Group findings. A group starts with a likely cause, and holds its effects and repeats."""
    groups: list[list[Finding]] = []
    for finding in _by_rank(list(findings)):
        fitting = [members for members in groups if _belongs(finding, members[0])]
        # Of several incidents, the last one before an effect is its likely cause.
        earlier = [
            members
            for members in fitting
            if members[0].rule == fitting[0][0].rule and members[0].step <= finding.step
        ]
        if fitting:
            (earlier[-1] if earlier else fitting[0]).append(finding)
        else:
            groups.append([finding])
    return groups
