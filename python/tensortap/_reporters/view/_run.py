"""Reads what the viewer's page asks of one run, which may be live."""

from __future__ import annotations

import contextlib
import json
import threading
from dataclasses import replace

from tensortap import _store
from tensortap._errors import NotFoundError, TensortapError
from tensortap._modes import modes
from tensortap._query.parts import groups_in_order, read_ahead
from tensortap._query.table import LAST_STEP, Query
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._reporters.report._charts import (
    VITALS,
    Json,
    Saved,
    curves_of,
    details_of,
    read_saved,
    with_histograms,
)
from tensortap._reporters.report._heat_map import TITLES, HeatMap, is_on_map
from tensortap._reporters.report._summary import about, summary_of
from tensortap.rules._check import Checker, Outcome, default_rules

_POINTS = 600
_SIZES = ("l2", "l1", "abs_mean", "abs_max", "std", "max", "mean")


class ViewedRun:
    """Its methods may be called from several threads. `first` and `last` are steps."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self._lock, self._lock_of_maps, self._lock_of_rules = (threading.Lock() for _ in range(3))
        self._cursor: _store.Cursor | None = None
        self._tensors: dict[str, Tensor] = {}
        self._tensors_version = 0
        self._listed_maps: list[Json] = []
        self._maps: dict[tuple[modes, str, str], tuple[_store.Cursor, HeatMap]] = {}
        self._checker = Checker(trial, default_rules())
        self._outcome: Outcome | None = None

    def _look_for_tensors(self) -> dict[str, Tensor]:
        with self._lock:
            self.trial._run.state()
            cursor, earlier = self.trial._run.cursor(), self._cursor
            is_same = earlier is not None and cursor.extends(earlier)
            if not is_same or (earlier and cursor.tensor_changes != earlier.tensor_changes):
                self._tensors = {n: self.trial.tensor(n) for n in self.trial.tensor_names()}
                self._tensors_version += 1
                self._listed_maps = [
                    {"title": title, "kind": kind, "mode": mode.name.lower()}
                    for kind, title in TITLES.items()
                    for mode in self.trial._saved_modes()
                    if self._query(self._on_map(kind), mode, None).present()
                ]
            if not is_same:
                self._outcome = None
            self._cursor = cursor
            return self._tensors

    def _on_map(self, kind: str) -> list[str]:
        return [name for name, tensor in self._tensors.items() if is_on_map(tensor, kind)]

    def _query(self, names: list[str], mode: modes, worker: str | None) -> Query:
        """Where runs are overlaid, one may lack the worker, and then shows its first."""
        worker = worker if worker in self.trial.workers() else self.trial.workers()[0]
        return self.trial._query(names, mode, worker=worker, is_exact_mode=True)

    def summary(self) -> Json:
        self._look_for_tensors()
        return summary_of(self.trial, self._outcome) | {
            "workers": self.trial.workers(),
            "heat_maps": self._listed_maps,
            "tensors_version": self._tensors_version,
            "version": [self._tensors_version, self.trial._run.last_write_time()],
        }

    def read_first_map(self) -> None:
        """Call it in a thread of its own, while the browser is still loading the page."""
        with contextlib.suppress(
            TensortapError, OSError
        ):  # The page's own request shows the error.
            self._look_for_tensors()
            for listed in self._listed_maps[:1]:
                self.heat_map(listed["kind"], modes[listed["mode"].upper()], "", 0, LAST_STEP)

    def check(self) -> Json:
        """Run the rules over what is new. The next summary has their findings."""
        with self._lock_of_rules:
            self._outcome = self._checker.run()
        return {}

    def tensors(self) -> list[Json]:
        return [about(one) for one in self._look_for_tensors().values()]

    def curves(self, worker: str, first: int, last: int) -> Json:
        chosen = [t for t in self._look_for_tensors().values() if t._is_loss or t.name in VITALS]
        names, all_saved = [one.name for one in chosen], []
        for mode in self.trial._saved_modes():
            table = self._query(names, mode, worker).table()
            all_saved += read_saved(table, chosen, ["value", "mean"])
        return curves_of(all_saved, first, last)

    def details(
        self, name: str, mode: modes, worker: str, first: int, last: int, step: int
    ) -> Json:
        """If the worker or the mode lacks the tensor, use the first that has it."""
        if (tensor := self._look_for_tensors().get(name)) is None:
            return {}
        for own_mode in dict.fromkeys([mode, *self.trial._saved_modes()]):
            for own_worker in dict.fromkeys([worker, *self.trial.workers()]):
                query = self._query([name], own_mode, own_worker)
                table = query.table(first, last)
                table = table if own_mode is mode and len(table._steps) > 1 else query.table()
                for saved in read_saved(table, [tensor], query.reader.possible_columns()):
                    details = details_of(with_histograms(saved, _POINTS, step), _POINTS)
                    return {saved.worker: {own_mode.name.lower(): json.loads(details)}}
        return {}

    def heat_map(self, kind: str, mode: modes, worker: str, first: int, last: int) -> Json:
        if kind not in TITLES:
            raise NotFoundError(f"there is no heat map of {kind!r}.")
        self._look_for_tensors()
        query = self._query(self._on_map(kind), mode, worker)
        if (first, last) != (0, LAST_STEP):
            # The saved step before the range reaches into it.
            return self._read_map(
                query, max(query.table(0, first).steps, default=0), last
            ).contents()
        with self._lock_of_maps:
            key = mode, str(query.worker), kind
            cursor, whole = self._maps.get(key, (None, None))
            if cursor is None or whole is None or not query.until.extends(cursor):
                whole = self._read_map(query, first, last)
            else:
                whole.extend(self._read_map(replace(query, after=cursor), first, last))
            self._maps[key] = query.until, whole
            return whole.contents()

    def _read_map(self, query: Query, first: int, last: int) -> HeatMap:
        made = HeatMap(query.table(first, last)._steps, self.trial.incidents(), query.mode)
        saved = query.reader.possible_columns()
        columns = ["l2"] if "l2" in saved else [name for name in _SIZES if name in saved]

        def read(group: tuple[list[str], list[Saved]]) -> None:
            names, rows = group
            tensors = [self.trial.tensor(name) for name in names]
            rows += read_saved(query.of(names).table(first, last), tensors, columns)

        groups: list[tuple[list[str], list[Saved]]] = [(one, []) for one in groups_in_order(query)]
        for _, rows in read_ahead(read, groups):
            while rows:
                made.add(rows.pop(0))
        return made
