"""Describes a run, its findings and its tensors for the page."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensortap._errors import NotFoundError
from tensortap._finding import Finding
from tensortap._query.comparison import compare
from tensortap._query.matching import Names
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._replay.stored import stored_replay
from tensortap._reporters.report._charts import Json, as_text
from tensortap._text import printable
from tensortap.rules._check import Outcome, group


def labels_of(trials: Sequence[Trial]) -> list[str]:
    """Leave out the folders that all runs share."""
    paths = [str(one.path).split("/") for one in trials]
    while all(len(path) > 1 and path[0] == paths[0][0] for path in paths):
        paths = [path[1:] for path in paths]
    return [printable("/".join(path)) for path in paths]


def summary_of(trial: Trial, outcome: Outcome | None) -> Json:
    """Until the rules have run, the findings are the incidents."""
    findings = outcome.findings if outcome else trial.incidents()
    known = outcome or Outcome(findings, [], {}, {})
    return {
        "state": trial._run.state(),
        "last_steps": {mode.name.lower(): trial.steps(mode)[-1] for mode in trial._saved_modes()},
        "all_workers": len(trial.workers()),
        "findings": [[_finding(trial, one) for one in members] for members in group(findings)],
        "is_checking": outcome is None,
        "checked": [rule for rule in known.ran if rule not in known.without_subject],
        "unchecked": {rule: str(lack) for rule, lack in known.skipped.items()}
        | {rule: f"{rule}: {reason}." for rule, reason in known.without_subject.items()},
    }


def _finding(trial: Trial, finding: Finding) -> Json:
    is_incident = finding.rule in ("nonfinite", "spike", "manual")
    replay = stored_replay(trial, finding) if is_incident else None
    more = {"mode": finding.mode.name.lower(), "is_incident": is_incident, "replay": replay}
    return vars(finding) | more


def about(tensor: Tensor) -> Json:
    call = f"call {tensor.call}" if tensor.call else ""
    key = "" if tensor._key == "output_0" else tensor._key
    return {
        "name": tensor.name,
        "label": printable(tensor.name),
        # A heat map's title gives the kind, so its rows need only these two.
        "layer": printable(tensor.layer or tensor.name),
        "part": printable(" ".join(filter(None, (call, key)))) if tensor.layer else "",
        "kind": tensor.kind.replace("_", " "),
        "layer_class": printable(tensor.layer_class or ""),
        "collections": tensor._collections,
    }


def profile_of(a: Trial, b: Trial, names: Names) -> Json:
    try:
        result = compare(a, b, names=names)
    except NotFoundError as error:
        return {"message": str(error), "names": [], "other_names": []}
    errors = result.errors
    return {
        "message": result.message,
        "step": result.step,
        "jump": result.first_jump and result.first_jump.tensor,
        "names": [one.name for one in errors],
        "other_names": [one.other_name for one in errors],
        "sources": [one.source for one in errors],
        "errors": as_text(np.array([one.error for one in errors], float), 3),
        "limits": as_text(np.array([one.limit for one in errors], float), 3),
    }
