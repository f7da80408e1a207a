"""Writes a run as one HTML file that works offline."""

from __future__ import annotations

import html
import importlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import resources
from pathlib import Path

from tensortap._arguments import Location, Progress
from tensortap._errors import DependencyError, StorageError
from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.nonfinite import COLUMNS, Masks
from tensortap._query.parts import groups_in_order, read_ahead
from tensortap._query.table import Query
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._reporters import replacing
from tensortap._reporters.report._charts import (
    HEAT_MAP_TITLES,
    HeatMap,
    Json,
    Saved,
    as_json,
    details_of,
    json_object,
    losses_of,
    packed,
    with_histograms,
)
from tensortap._text import printable
from tensortap.rules._check import Checker, default_rules, group

_MOST_WORKERS = 4
# The tensors share this many points among their curves, which limits the file's size.
_ALL_POINTS = 200_000
_FEWEST_POINTS, _MOST_POINTS = 32, 1000
# The watch saves this many steps up to an incident. The heat maps show each of them for the first.
_WATCHED_STEPS = 8


def write_report(trial: Trial, path: Location, progress: Progress | None = None) -> None:
    """Write the report to `path`. An existing file is replaced only once the new one is whole."""
    library = _plotting_library()
    if isinstance(path, Path) and path.exists() and not path.is_file():
        raise StorageError(f"cannot write the report to {str(path)!r}: it is a folder or a device.")
    with replacing(path, "the report") as draft:
        contents = _contents(trial, progress or (lambda done, total: None))
        text = as_json(contents)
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
    checker = Checker(trial, default_rules())
    outcome = checker.run(lambda done, total: progress(done * half // total, 2 * half))
    workers = _chosen_workers(trial, outcome.findings)
    points = _ALL_POINTS // max(len(tensors) * len(workers), 1)
    charts = _Charts(trial, tensors, workers, min(max(points, _FEWEST_POINTS), _MOST_POINTS))
    charts.read(lambda done: progress(half + done, 2 * half))
    return {
        "state": trial._run.state(),
        "last_steps": {mode.name.lower(): trial.steps(mode)[-1] for mode in trial._saved_modes()},
        "workers": workers,
        "all_workers": len(trial.workers()),
        "findings": [list(map(_finding, members)) for members in group(outcome.findings)],
        "checked": [rule for rule in outcome.ran if rule not in outcome.without_subject],
        "unchecked": {rule: str(lack) for rule, lack in outcome.skipped.items()}
        | {rule: f"{rule}: {reason}." for rule, reason in outcome.without_subject.items()},
        **charts.contents(),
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
    """Collects chart data some tensors at a time, so that a large run is never all in memory."""

    def __init__(
        self, trial: Trial, tensors: list[Tensor], workers: list[str], points: int
    ) -> None:
        self._by_name, self._points = {tensor.name: tensor for tensor in tensors}, points
        self._alarm = trial.first_nonfinite() or next(iter(trial.incidents()), None)
        saved_modes = trial._saved_modes()
        self._all = trial._query(list(self._by_name), modes.GLOBAL, is_any_worker=True)
        self._queries = [
            replace(self._all, mode=mode, worker=worker, is_exact_mode=True)
            for worker in workers
            for mode in saved_modes
        ]
        self._tensors: list[Json] = []
        self._losses: dict[str, list[Saved]] = {worker: [] for worker in workers}
        self._maps: dict[tuple[modes, str, str], HeatMap] = {}

    def read(self, progress: Callable[[int], None]) -> None:
        reductions = self._all.reader.possible_columns()
        has_histograms = self._all.reader.has_histograms()

        def read_group(some: dict[str, list[Saved]]) -> None:
            tensors = [self._by_name[name] for name in some]
            for query in self._queries:
                table = query.of(list(some)).table()
                table._load(
                    [*COLUMNS, *reductions, *["global_step"] * any(t._is_loss for t in tensors)]
                )
                nonfinite = Masks().nonfinite(table, tensors)
                for row, tensor in enumerate(tensors):
                    if saved := Saved.of(tensor, table, row, reductions, nonfinite):
                        if has_histograms or (table["_is_raw"][row] == 1).any():
                            saved = with_histograms(saved, self._points)
                        some[tensor.name].append(saved)

        for kind in HEAT_MAP_TITLES:
            for query in self._queries:
                self._add_heat_map(query, kind)
        groups: Iterator[dict[str, list[Saved]]] = (
            {name: [] for name in names}
            for names in list(groups_in_order(self._all, len(self._losses)))
        )
        for some in read_ahead(read_group, groups):
            for name, all_saved in some.items():
                self._add(self._by_name[name], all_saved)
            progress(len(self._tensors))

    def _add_heat_map(self, query: Query, kind: str) -> None:
        names = [name for name, t in self._by_name.items() if t.kind == kind and not t._is_loss]
        watched = range(0)
        if self._alarm and self._alarm.mode is query.mode:
            watched = range(self._alarm.step - _WATCHED_STEPS + 1, self._alarm.step + 1)
        self._maps[query.mode, str(query.worker), kind] = HeatMap(
            query.of(names).table()._steps, watched
        )

    def _add(self, tensor: Tensor, all_saved: list[Saved]) -> None:
        details: dict[str, dict[str, str]] = defaultdict(dict)
        for saved in all_saved:
            details[saved.worker][saved.mode.name.lower()] = details_of(saved, self._points)
            if tensor._is_loss:
                self._losses[saved.worker].append(saved.for_loss_chart())
            elif tensor.kind in HEAT_MAP_TITLES:
                self._maps[saved.mode, saved.worker, tensor.kind].add(len(self._tensors), saved)
        self._tensors.append(
            {
                "name": tensor.name,
                "label": printable(tensor.name),
                "row": printable(_row_label(tensor)),
                "kind": tensor.kind.replace("_", " "),
                "layer_class": printable(tensor.layer_class or ""),
                "collections": tensor._collections,
                "nonfinite": any(saved.nonfinite.any() for saved in all_saved),
                "details": packed(json_object({w: json_object(own) for w, own in details.items()})),
            }
        )

    def contents(self) -> Json:
        maps = [
            {"title": title, "mode": mode.name.lower(), "worker": worker} | heat_map.contents()
            for kind, title in HEAT_MAP_TITLES.items()
            for (mode, worker, own_kind), heat_map in self._maps.items()
            if own_kind == kind and heat_map
        ]
        losses = {worker: losses_of(all_saved) for worker, all_saved in self._losses.items()}
        return {"tensors": self._tensors, "losses": losses, "heat_maps": maps}


def _row_label(tensor: Tensor) -> str:
    """Return the tensor's label in a heat map. It omits the kind, which the map's title gives."""
    if not tensor.layer:
        return tensor.name
    call = f"call {tensor.call}" if tensor.call else ""
    key = "" if tensor._key == "output_0" else tensor._key
    return " ".join(filter(None, (tensor.layer, call, key)))
