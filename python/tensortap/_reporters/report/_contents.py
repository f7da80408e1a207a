"""All that the page is given, as JSON."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._reporters.report._details import details_of
from tensortap._reporters.report._heat_map import TITLES, HeatMap
from tensortap._reporters.report._losses import losses_of
from tensortap._reporters.report._series import Json, Series, packed, series_of
from tensortap._text import printable
from tensortap.rules._check import default_rules, run_rules
from tensortap.rules._grouping import group

_MOST_WORKERS = 4
# Points of a curve, times the tensors. This sets the file's size.
_ALL_POINTS = 200_000
_FEWEST_POINTS, _MOST_POINTS = 32, 1000
_WATCHED_STEPS = 8


def contents_of(trial: Trial, progress: Callable[[int, int], None]) -> Json:
    tensors = [trial.tensor(name) for name in trial.tensor_names()]
    half = len(tensors)  # The rules take the first half of the progress.
    outcome = run_rules(
        trial, default_rules(), lambda done, total: progress(done * half // total, 2 * half)
    )
    workers = _chosen_workers(trial, outcome.findings)
    points = _ALL_POINTS // max(len(tensors) * len(workers), 1)
    charts = _Charts(workers, min(max(points, _FEWEST_POINTS), _MOST_POINTS))
    for done, tensor in enumerate(tensors, 1):
        charts.add(tensor)
        progress(half + done, 2 * half)
    return {
        "state": trial._run.state(),
        "last_steps": {mode.name.lower(): trial.steps(mode)[-1] for mode in trial._saved_modes()},
        "workers": workers,
        "all_workers": len(trial.workers()),
        "findings": [list(map(_finding, members)) for members in group(outcome.findings)],
        "checked": outcome.ran,
        "unchecked": {rule: str(lack) for rule, lack in outcome.skipped.items()},
        **charts.contents(trial.first_nonfinite()),
    }


def _chosen_workers(trial: Trial, findings: list[Finding]) -> list[str]:
    """Of many, those with a finding come first."""
    workers = trial.workers()
    blamed = [finding.worker for finding in findings if finding.worker]
    chosen = list(dict.fromkeys([*blamed, *workers]))[:_MOST_WORKERS]
    return [worker for worker in workers if worker in chosen]


def _finding(finding: Finding) -> Json:
    return {
        "rule": finding.rule,
        "step": finding.step,
        "mode": finding.mode.name.lower(),
        "worker": finding.worker,
        "tensor": finding.tensor,
        # The watch's message ends by sending its reader here.
        "message": finding.message.rsplit(" See: tensortap report ", 1)[0],
    }


class _Charts:
    """Takes one tensor at a time, so that a large run is never in memory whole."""

    def __init__(self, workers: list[str], points: int) -> None:
        self._points = points
        self._tensors: list[Json] = []
        self._losses: dict[str, list[Series]] = {worker: [] for worker in workers}
        self._maps: dict[tuple[modes, str, str], HeatMap] = defaultdict(HeatMap)

    def add(self, tensor: Tensor) -> None:
        details: dict[str, Json] = defaultdict(dict)
        nonfinite = False
        for worker, losses in self._losses.items():
            for series in series_of(tensor, worker):
                details[worker][series.mode.name.lower()] = details_of(series, self._points)
                nonfinite |= bool(series.nonfinite().any())
                if "losses" in tensor._collections:
                    losses.append(series)
                elif tensor.kind in TITLES:
                    self._maps[series.mode, worker, tensor.kind].add(len(self._tensors), series)
        self._tensors.append(
            {
                "name": tensor.name,
                "label": printable(tensor.name),
                "row": printable(_row_label(tensor)),
                "kind": tensor.kind.replace("_", " "),
                "layer_class": printable(tensor.layer_class or ""),
                "collections": tensor._collections,
                "nonfinite": nonfinite,
                "details": packed(details),
            }
        )

    def contents(self, alarm: Finding | None) -> Json:
        maps = []
        for kind, title in TITLES.items():
            for (mode, worker, own_kind), heat_map in self._maps.items():
                if own_kind != kind or not heat_map:
                    continue
                watched = range(0)
                if alarm and alarm.mode is mode:
                    watched = range(alarm.step - _WATCHED_STEPS + 1, alarm.step + 1)
                view = {"title": title, "mode": mode.name.lower(), "worker": worker}
                maps.append(view | heat_map.contents(watched))
        losses = {worker: losses_of(series) for worker, series in self._losses.items()}
        return {"tensors": self._tensors, "losses": losses, "heat_maps": maps}


def _row_label(tensor: Tensor) -> str:
    """In a heat map, whose title tells the kind."""
    if not tensor.layer:
        return tensor.name
    call = f"call {tensor.call}" if tensor.call else ""
    key = "" if tensor._key == "output_0" else tensor._key
    return " ".join(filter(None, (tensor.layer, call, key)))
