"""Running rules over a run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tensortap import _arguments as check
from tensortap import _store
from tensortap import rules as built_in
from tensortap._errors import ArgumentError, ArgumentTypeError
from tensortap._finding import Finding
from tensortap._query.trial import Trial
from tensortap._rule import MissingDataError, Rule
from tensortap.rules._base import CurveRule, Progress, scan
from tensortap.rules._grouping import group
from tensortap.rules._survey import Survey

RuleLike = Rule | type[Rule] | str

BUILT_IN: dict[str, type[Rule]] = {
    member.name: member
    for member in (getattr(built_in, name) for name in built_in.__all__)
    if issubclass(member, Rule)
}


@dataclass(frozen=True)
class Outcome:
    findings: list[Finding]
    """Causes before their effects."""
    ran: list[str]
    skipped: dict[str, MissingDataError]


def default_rules() -> list[Rule]:
    return [rule() for rule in BUILT_IN.values() if rule is not built_in.SimilarAcrossRuns]


def rule_class(name: str) -> type[Rule]:
    if name not in BUILT_IN:
        raise ArgumentError(
            f"there is no rule {name!r}.{_store.suggestion(name, list(BUILT_IN))}"
            f" The rules are {', '.join(BUILT_IN)}."
        )
    return BUILT_IN[name]


def as_rules(rules: RuleLike | Iterable[RuleLike]) -> list[Rule]:
    several = isinstance(rules, Iterable) and not isinstance(rules, str)
    return [_as_rule(rule) for rule in (rules if several else [rules])]  # type: ignore[union-attr]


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


def run_rules(trial: Trial, rules: list[Rule], progress: Progress | None = None) -> Outcome:
    # A subclass with a check of its own cannot share the pass.
    shared = [r for r in rules if isinstance(r, CurveRule) and type(r).check is CurveRule.check]
    scanned = scan(shared, Survey(trial), progress) if shared else []
    results = dict(zip(map(id, shared), scanned, strict=True))
    first: dict[tuple[str, str | None], Finding] = {}
    ran, skipped = [], {}
    for rule in rules:
        result = results[id(rule)] if id(rule) in results else _run_alone(rule, trial)
        if isinstance(result, MissingDataError):
            skipped[rule.name] = result
            continue
        ran.append(rule.name)
        for finding in result:
            first.setdefault((finding.rule, finding.tensor), finding)
    return Outcome([f for members in group(first.values()) for f in members], ran, skipped)


def _run_alone(rule: Rule, trial: Trial) -> list[Finding] | MissingDataError:
    try:
        result = rule.check(trial) or ()
        findings = list(result) if isinstance(result, Iterable) else [result]
    except MissingDataError as lack:
        return lack
    for finding in findings:
        if not isinstance(finding, Finding):
            raise ArgumentTypeError(
                f"{type(rule).__name__}.check gave a {type(finding).__name__}. It must yield"
                " findings: make each with self.finding(tensor, step, message)."
            )
    return findings
