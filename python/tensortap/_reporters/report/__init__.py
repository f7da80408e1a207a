"""Writes a run as one HTML file that works offline."""

from __future__ import annotations

import html
import importlib
import json
import re
from collections import defaultdict
from importlib import resources
from pathlib import Path

from tensortap._arguments import Progress
from tensortap._errors import DependencyError, StorageError
from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.curve import Curve, curves_by_mode
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._reporters import replacing
from tensortap._reporters.report._charts import (
    HEAT_MAP_TITLES,
    HeatMap,
    Json,
    details_of,
    losses_of,
    packed,
)
from tensortap._text import printable
from tensortap.rules._check import default_rules, group, run_rules

_MOST_WORKERS = 4
# The tensors share this many points among their curves, which limits the file's size.
_ALL_POINTS = 200_000
_FEWEST_POINTS, _MOST_POINTS = 32, 1000
# The watch saves this many steps up to its finding, and the heat maps show each of them.
_WATCHED_STEPS = 8


def write_report(trial: Trial, path: Path, progress: Progress | None = None) -> None:
    """Write the report to `path`. An existing file is replaced only once the new one is whole."""
    library = _plotting_library()
    if path.exists() and not path.is_file():
        raise StorageError(f"cannot write the report to {str(path)!r}: it is a folder or a device.")
    with replacing(path, "the report") as draft:
        contents = _contents(trial, progress or (lambda done, total: None))
        text = json.dumps(contents, separators=(",", ":"), allow_nan=False)
        draft.write_text(_page(printable(str(trial.path)), library, text), encoding="utf-8")


def _plotting_library() -> str:
    try:
        plotly = importlib.import_module("plotly.offline")
    except ImportError as error:
        raise DependencyError(
            "the report needs plotly. Run: pip install 'tensortap[report]'"
        ) from error
    return str(plotly.get_plotlyjs())


def _page(title: str, library: str, contents: str) -> str:
    def read(name: str) -> str:
        return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")

    parts = {
        "title": html.escape(title),
        "style": read("page.css"),
        "library": library,
        # Escape "<", so that no name can close the script element.
        "contents": contents.replace("<", "\\u003c"),
        "script": "\n".join(map(read, ("charts.js", "heat_map.js", "tensor.js", "page.js"))),
    }
    # Fill all placeholders in one pass, so that a name such as "{{title}}" stays as it is.
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], read("page.html"))


def _contents(trial: Trial, progress: Progress) -> Json:
    """Return all the data that the page's script is given."""
    tensors = [trial.tensor(name) for name in trial.tensor_names()]
    half = len(tensors)  # The rules fill the first half of the progress bar.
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
    """Choose the workers to chart. If there are too many, prefer those that have a finding."""
    workers = trial.workers()
    blamed = [finding.worker for finding in findings if finding.worker]
    chosen = list(dict.fromkeys([*blamed, *workers]))[:_MOST_WORKERS]
    return [worker for worker in workers if worker in chosen]


def _finding(finding: Finding) -> Json:
    return vars(finding) | {"mode": finding.mode.name.lower()}


class _Charts:
    """Collects chart data one tensor at a time, so that a large run is never in memory at once."""

    def __init__(self, workers: list[str], points: int) -> None:
        self._points = points
        self._tensors: list[Json] = []
        self._losses: dict[str, list[Curve]] = {worker: [] for worker in workers}
        self._maps: dict[tuple[modes, str, str], HeatMap] = defaultdict(HeatMap)

    def add(self, tensor: Tensor) -> None:
        details: dict[str, Json] = defaultdict(dict)
        nonfinite = False
        for worker, losses in self._losses.items():
            for curve in curves_by_mode(tensor, worker):
                details[worker][curve.mode.name.lower()] = details_of(curve, self._points)
                nonfinite |= bool(curve.nonfinite.any())
                if tensor._is_loss:
                    losses.append(curve)
                elif tensor.kind in HEAT_MAP_TITLES:
                    self._maps[curve.mode, worker, tensor.kind].add(len(self._tensors), curve)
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
        for kind, title in HEAT_MAP_TITLES.items():
            for (mode, worker, own_kind), heat_map in self._maps.items():
                if own_kind != kind or not heat_map:
                    continue
                watched = range(0)
                if alarm and alarm.mode is mode:
                    watched = range(alarm.step - _WATCHED_STEPS + 1, alarm.step + 1)
                view = {"title": title, "mode": mode.name.lower(), "worker": worker}
                maps.append(view | heat_map.contents(watched))
        losses = {worker: losses_of(curves) for worker, curves in self._losses.items()}
        return {"tensors": self._tensors, "losses": losses, "heat_maps": maps}


def _row_label(tensor: Tensor) -> str:
    """Return the tensor's label in a heat map. It omits the kind, which the map's title gives."""
    if not tensor.layer:
        return tensor.name
    call = f"call {tensor.call}" if tensor.call else ""
    key = "" if tensor._key == "output_0" else tensor._key
    return " ".join(filter(None, (tensor.layer, call, key)))
