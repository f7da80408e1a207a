"""Runs the rules that check many tensors, and reads the run once for all of them."""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from tensortap import _store
from tensortap._arguments import Progress, Regex
from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query import nonfinite
from tensortap._query.parts import read_ahead
from tensortap._query.table import Flags, Table, groups_by_schedule
from tensortap._query.tensor import Tensor
from tensortap.rules._base import BuiltInRule, Inventory, MissingDataError, NoSubject, Result
from tensortap.rules._history import History, Window, last_true


@dataclass(frozen=True, kw_only=True)
class TableRule(BuiltInRule):
    """A rule that checks many tensors at once, and goes through their steps in order."""

    regex: Regex | None = None

    _needs: ClassVar[tuple[str, ...]]
    """The reductions without which the rule cannot check a tensor."""
    _also_reads: ClassVar[tuple[str, ...]] = ()
    _collection: ClassVar[str]
    """The collection that the user is told to record if no tensor fits the rule."""
    _lack: ClassVar[str] = "it found no such layer"
    """What the user is told if the outputs were recorded, but none fits the rule."""

    def _check(self, inventory: Inventory) -> list[Finding]:
        (result,) = Scan([self]).advance(inventory)
        if isinstance(result, MissingDataError):
            raise result
        return result

    @abstractmethod
    def _wants(self, tensor: Tensor, inventory: Inventory) -> bool:
        """Return whether to check this tensor. It is not called if the user gave a `regex`."""

    def _prepare(self, window: Window) -> bool:
        """Return whether any tensor has the data. It may first derive a missing reduction."""
        return bool(window.has(*self._needs).any())

    @abstractmethod
    def _update(self, history: History, window: Window, inventory: Inventory) -> None:
        """Add the next steps to the history."""

    @abstractmethod
    def _suspects(self, history: History) -> Flags:
        """Flag the tensors that may have the fault."""

    @abstractmethod
    def _inspect(self, history: History, row: int, inventory: Inventory) -> Finding | None:
        """Return the fault of one suspect, if it has it."""

    def _conclude(self, findings: list[Finding], inventory: Inventory) -> list[Finding]:
        """Turn the earliest finding of each tensor into the rule's result."""
        return findings

    def _known_result(self, inventory: Inventory) -> list[Finding] | None:
        """Return the rule's result, if it needs no tensor for that."""
        return None

    def _choose(self, inventory: Inventory) -> set[str]:
        if self.regex is not None:
            return set(inventory.trial.tensor_names(regex=self.regex))
        return {tensor.name for tensor in inventory.tensors if self._wants(tensor, inventory)}

    def _without_data(self, inventory: Inventory, chosen: set[str]) -> Result:
        """Return the rule's result for a run in which it could check no tensor."""
        if chosen:
            return MissingDataError(
                f"{self.name} needs the reductions {', '.join(self._needs)} of {self._collection}."
                " Add them to the ReductionConfig, or record with the default one."
            )
        if self.regex is not None:
            return MissingDataError(
                f"no tensor matches the regex of {self.name}, {self.regex!r}."
                " `tensortap ls` lists the names."
            )
        if self._collection == "outputs" and "output" in inventory.kinds:
            return NoSubject(self._lack)
        return MissingDataError(
            f"{self.name} needs the collection {self._collection}. Add"
            f' "{self._collection}" to include_collections.'
        )


@dataclass(frozen=True)
class _Task:
    """How one tensor is checked: in which mode, and by which of the rules."""

    mode: modes
    rules: tuple[int, ...]


class _Group:
    """Tensors of one worker and mode that are read together, and the rules' histories of them."""

    def __init__(self, worker: str, tensors: list[Tensor], tasks: list[_Task]) -> None:
        self.worker, self.mode, self.tensors, self.tasks = worker, tasks[0].mode, tensors, tasks
        self.names = [tensor.name for tensor in tensors]
        self.cursor: _store.Cursor | None = None
        self.last_step = np.full(len(tensors), -1)
        self.is_valid = np.full(len(tensors), True)
        """False for a tensor whose history is wrong, and which another group reads again."""
        rows = defaultdict(list)
        for row, task in enumerate(tasks):
            for rule in task.rules:
                rows[rule].append(row)
        self.histories = {
            rule: (np.array(own), History([tensors[row] for row in own], self.mode, worker))
            for rule, own in rows.items()
        }


class Scan:
    """Checks a run with several rules. Each call of `advance` reads only what is new."""

    def __init__(self, rules: Sequence[TableRule]) -> None:
        self._rules = rules
        self._inventory: Inventory | None = None
        self._chosen: list[set[str]] = []
        self._tasks: dict[tuple[str, str], _Task] = {}
        self._groups: list[_Group] = []
        self._masks: dict[tuple[str, modes], nonfinite.Masks] = defaultdict(nonfinite.Masks)
        self._has_data = [False] * len(rules)
        self._found: list[dict[str, Finding]] = [{} for _ in rules]
        self._concluded: list[list[Finding]] = [[] for _ in rules]

    def advance(self, inventory: Inventory, progress: Progress | None = None) -> list[Result]:
        """Return each rule's result. A tensor's finding stays, once it has been returned."""
        known = [rule._known_result(inventory) for rule in self._rules]
        if inventory is not self._inventory:
            self._inventory = inventory
            self._chosen = [
                rule._choose(inventory) if result is None else set()
                for rule, result in zip(self._rules, known, strict=True)
            ]
            self._assign_tasks(inventory)
        with np.errstate(all="ignore"):
            waiting = list(self._groups)
            while waiting:
                waiting = self._add_groups(self._read(waiting, inventory, progress), inventory)
            self._groups = [group for group in self._groups if group.is_valid.any()]
            return [
                self._result(number, inventory) if result is None else result
                for number, result in enumerate(known)
            ]

    def _assign_tasks(self, inventory: Inventory) -> None:
        """Check each tensor in its training steps, or else in its first mode."""
        names = [name for name in inventory.by_name if any(name in c for c in self._chosen)]
        tasks = {}
        for mode in dict.fromkeys([inventory.training_mode, *modes]):
            present = inventory.query(names, mode).present()
            own = {
                name: _Task(mode, tuple(i for i, c in enumerate(self._chosen) if name in c))
                for name in present
            }
            names = [name for name in names if name not in own]
            for worker in inventory.workers if present else ():
                for name in inventory.query(present, mode, worker).present():
                    tasks[worker, name] = own[name]
        for group in self._groups:
            group.is_valid &= [
                tasks.get((group.worker, name)) == task
                for name, task in zip(group.names, group.tasks, strict=True)
            ]
        changed = [key for key, task in tasks.items() if self._tasks.get(key) != task]
        self._tasks = tasks
        self._add_groups(changed, inventory)

    def _add_groups(self, keys: list[tuple[str, str]], inventory: Inventory) -> list[_Group]:
        """Make groups that read these tensors of these workers from their first step."""
        names = defaultdict(list)
        for worker, name in keys:
            names[worker, self._tasks[worker, name].mode].append(name)
        added = [
            _Group(
                worker, [inventory.by_name[n] for n in some], [self._tasks[worker, n] for n in some]
            )
            for (worker, mode), all_names in names.items()
            for some in groups_by_schedule(inventory.query(all_names, mode, worker))
        ]
        self._groups += added
        return added

    def _read(
        self, groups: list[_Group], inventory: Inventory, progress: Progress | None
    ) -> list[tuple[str, str]]:
        """Give the groups their new steps. Return the tensors that must be read from the start."""

        def parts() -> Iterator[tuple[_Group, Table, float]]:
            for done, group in enumerate(groups):
                query = inventory.query(group.names, group.mode, group.worker)
                table = replace(query, after=group.cursor).table()
                group.cursor = inventory.cursor
                for part in table._by_steps():
                    share = np.searchsorted(table._steps, part._steps[-1]) / len(table._steps)
                    yield group, part, (done + float(share)) / len(groups)

        def load(part: tuple[_Group, Table, float]) -> None:
            rules = [self._rules[number] for number in part[0].histories]
            columns = [name for rule in rules for name in (*rule._needs, *rule._also_reads)]
            part[1]._load([*nonfinite.COLUMNS, *columns])

        again = []
        is_first_pass = any(group.cursor is None for group in groups)
        for group, table, done in read_ahead(load, parts(), in_thread=is_first_pass):
            to_reread = self._update(group, table, inventory) & group.is_valid
            group.is_valid &= ~to_reread
            again += [
                (group.worker, group.names[row]) for row in np.flatnonzero(to_reread).tolist()
            ]
            if progress:
                progress(round(done * 1000), 1000)
        return again

    def _update(self, group: _Group, table: Table, inventory: Inventory) -> Flags:
        """Return the tensors whose earlier steps have changed, or now mean something else."""
        saved = table["_is_raw"] >= 0
        last = last_true(saved)
        to_reread: Flags = (last >= 0) & (table._steps[saved.argmax(axis=1)] <= group.last_step)
        masks = self._masks[group.worker, group.mode]
        bad = masks.nonfinite(table, group.tensors, seen=group.last_step >= 0)
        if masks.no_longer_masks:
            to_reread |= [name in masks.no_longer_masks for name in group.names]
            masks.no_longer_masks.clear()
        group.last_step = np.where(last >= 0, table._steps[last], group.last_step)
        whole = Window.of(table, bad)
        for number, (rows, history) in group.histories.items():
            rule, window = self._rules[number], whole.only(rows)
            if rule._prepare(window):
                self._has_data[number] = True
                rule._update(history, window, inventory)
        return to_reread

    def _result(self, number: int, inventory: Inventory) -> Result:
        rule, found = self._rules[number], self._found[number]
        if not self._has_data[number]:
            return rule._without_data(inventory, self._chosen[number])
        new: dict[str, Finding] = {}
        for group in (group for group in self._groups if number in group.histories):
            rows, history = group.histories[number]
            for row in np.flatnonzero(rule._suspects(history) & group.is_valid[rows]).tolist():
                name = history.tensors[row].name
                finding = None if name in found else rule._inspect(history, row, inventory)
                if finding and finding.step < new.setdefault(name, finding).step:
                    new[name] = finding
        if new:
            found.update(new)
            in_order = [found[name] for name in inventory.by_name if name in found]
            self._concluded[number] = rule._conclude(in_order, inventory)
        return self._concluded[number]
