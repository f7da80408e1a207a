"""Findings that share a cause."""

from __future__ import annotations

from collections.abc import Iterable

from tensortap._finding import Finding

_NO_LEARNING = {"unchanged_tensor", "weight_update_ratio", "loss_not_decreasing"}
_NO_SIGNAL = {"vanishing_gradient", "all_zero", "tensor_variance", *_NO_LEARNING}
_BAD_LAYERS = {"dead_relu", "saturated_activation", *_NO_SIGNAL}

# What each rule's fault brings with it. A rule comes before those that it explains.
_EFFECTS = {
    "nonfinite": {"exploding_tensor", "stalled_training", *_BAD_LAYERS},
    "poor_weight_initialization": {"exploding_tensor", *_BAD_LAYERS},
    "exploding_tensor": _BAD_LAYERS,
    "dead_relu": _NO_SIGNAL,
    "saturated_activation": _NO_SIGNAL,
    "all_zero": {"vanishing_gradient", "tensor_variance", *_NO_LEARNING},
    "vanishing_gradient": {"tensor_variance", *_NO_LEARNING},
    "tensor_variance": {"loss_not_decreasing"},
    "weight_update_ratio": {"unchanged_tensor", "loss_not_decreasing"},
    "unchanged_tensor": {"loss_not_decreasing"},
    "overfit": {"overtraining"},
}
_RANKS = {rule: rank for rank, rule in enumerate(_EFFECTS)}

# The steps of these say nothing about which came first: a loss is judged from its start, the best
# validation precedes the gap, and the growth towards a NaN precedes the NaN.
_TIMELESS = {"loss_not_decreasing", "overtraining"}
_LEADS_TO_NAN = {"exploding_tensor", "tensor_variance", "weight_update_ratio"}


def _explains(cause: Finding, effect: Finding) -> bool:
    if effect.rule not in _EFFECTS.get(cause.rule, ()):
        return False
    if effect.rule in _TIMELESS or (cause.rule == "nonfinite" and effect.rule in _LEADS_TO_NAN):
        return True
    return effect.mode is cause.mode and effect.step >= cause.step


def group(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Each group starts with its likely cause. The rest are of the same rule, or its effects."""
    groups: list[list[Finding]] = []
    by_rank = sorted(findings, key=lambda f: (_RANKS.get(f.rule, len(_RANKS)), f.step))
    for finding in by_rank:
        for members in groups:
            if members[0].rule == finding.rule or _explains(members[0], finding):
                members.append(finding)
                break
        else:
            groups.append([finding])
    return groups
