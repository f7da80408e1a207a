"""Writes a run as one HTML file that works offline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tensortap._arguments import Location, Progress
from tensortap._errors import StorageError
from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.matching import Names
from tensortap._query.parts import groups_in_order, read_ahead
from tensortap._query.table import Query
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._reporters import replacing
from tensortap._reporters.report._charts import (
    VITALS,
    Json,
    Saved,
    curves_of,
    details_of,
    json_object,
    packed,
    read_saved,
    with_histograms,
)
from tensortap._reporters.report._heat_map import TITLES, HeatMap, is_on_map
from tensortap._reporters.report._page import page, plotting_library
from tensortap._reporters.report._summary import about, labels_of, profile_of, summary_of
from tensortap._text import printable
from tensortap.rules._check import Checker, default_rules

_MOST_WORKERS = 4
# The tensors of all runs share this many points among their curves, which limits the file's size.
_ALL_POINTS = 100_000
_FEWEST_POINTS, _MOST_POINTS = 32, 1000


def write_report(
    trial: Trial,
    path: Location,
    progress: Progress | None = None,
    others: Sequence[Trial] = (),
    names: Names = None,
) -> None:
    """Write the report to `path`. An existing file is replaced only once the new one is whole."""
    library, trials = plotting_library("report"), [trial, *others]
    if isinstance(path, Path) and path.exists() and not path.is_file():
        raise StorageError(f"cannot write the report to {str(path)!r}: it is a folder or a device.")
    with replacing(path, "the report") as draft:
        runs: list[Json] = []

        def advance(done: int, total: int) -> None:
            if progress:
                progress(len(runs) * total + done, len(trials) * total)

        for one, label in zip(trials, labels_of(trials), strict=True):
            profile = profile_of(trial, one, names) if runs else None
            contents = _contents(one, _ALL_POINTS // len(trials), advance)
            runs.append({"label": label, "profile": profile, **contents})
        text = page(printable(str(trial.path)), library, {"is_served": False, "runs": runs})
        draft.write_text(text, encoding="utf-8")


def _contents(trial: Trial, all_points: int, progress: Progress) -> Json:
    """Return all that the page's script is given of one run."""
    tensors = [trial.tensor(name) for name in trial.tensor_names()]
    half = len(tensors)  # The rules fill the first half of the progress bar.
    checker = Checker(trial, default_rules())
    outcome = checker.run(lambda done, total: progress(done * half // total, 2 * half))
    workers = _chosen_workers(trial, outcome.findings)
    points = all_points // max(len(tensors) * len(workers), 1)
    charts = _Charts(trial, tensors, workers, min(max(points, _FEWEST_POINTS), _MOST_POINTS))
    charts.read(lambda done: progress(half + done, 2 * half))
    return {**summary_of(trial, outcome), "workers": workers, **charts.contents()}


def _chosen_workers(trial: Trial, findings: list[Finding]) -> list[str]:
    """Choose the workers to chart. If there are too many, prefer those that have a finding."""
    workers = trial.workers()
    blamed = [finding.worker for finding in findings if finding.worker]
    chosen = list(dict.fromkeys([*blamed, *workers]))[:_MOST_WORKERS]
    return [worker for worker in workers if worker in chosen]


class _Charts:
    """Collects chart data some tensors at a time, so that a large run is never all in memory."""

    def __init__(
        self, trial: Trial, tensors: list[Tensor], workers: list[str], points: int
    ) -> None:
        self._by_name, self._points = {tensor.name: tensor for tensor in tensors}, points
        self._incidents = trial.incidents()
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
                for saved in read_saved(query.of(list(some)).table(), tensors, reductions):
                    has_any = has_histograms or saved.has_raw
                    some[saved.tensor.name].append(
                        with_histograms(saved, self._points) if has_any else saved
                    )

        for kind in TITLES:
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
        names = [name for name, tensor in self._by_name.items() if is_on_map(tensor, kind)]
        self._maps[query.mode, str(query.worker), kind] = HeatMap(
            query.of(names).table()._steps, self._incidents, query.mode
        )

    def _add(self, tensor: Tensor, all_saved: list[Saved]) -> None:
        details: dict[str, dict[str, str]] = defaultdict(dict)
        for saved in all_saved:
            details[saved.worker][saved.mode.name.lower()] = details_of(saved, self._points)
            if tensor._is_loss or tensor.name in VITALS:
                self._losses[saved.worker].append(saved.for_loss_chart())
            elif tensor.kind in TITLES:
                self._maps[saved.mode, saved.worker, tensor.kind].add(saved)
        text = json_object({worker: json_object(own) for worker, own in details.items()})
        is_nonfinite = any(saved.nonfinite.any() for saved in all_saved)
        self._tensors.append({**about(tensor), "nonfinite": is_nonfinite, "details": packed(text)})

    def contents(self) -> Json:
        maps = [
            {"title": title, "mode": mode.name.lower(), "worker": worker} | heat_map.contents()
            for kind, title in TITLES.items()
            for (mode, worker, own_kind), heat_map in self._maps.items()
            if own_kind == kind and heat_map
        ]
        curves = {worker: curves_of(all_saved) for worker, all_saved in self._losses.items()}
        return {"tensors": self._tensors, "curves": curves, "heat_maps": maps}
