"""Reads a run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensortap import _arguments as check
from tensortap import _html, _store
from tensortap._arguments import PathLike, Regex, Url, as_mode, mode_number
from tensortap._bucket.client import Bucket
from tensortap._finding import Finding, Findings
from tensortap._modes import ModeLike, is_training
from tensortap._modes import modes as Mode
from tensortap._query.tensor import Tensor
from tensortap._text import abridged, counted

if TYPE_CHECKING:
    import pandas

    from tensortap._query.table import Query, Table
    from tensortap.rules._check import RuleLike


@dataclass(frozen=True)
class SavedCollection:
    name: str
    tensor_names: list[str]


class Trial:
    """A finished or a live run. Each call sees what a live run has written so far.

    Several threads may use one trial at once.

    In all methods, `mode` defaults to TRAIN, or to the run's first mode if it has no TRAIN step.

    Args:
        path: The folder that the run was recorded to, or its URL in a bucket.

    Example:
        >>> trial = tt.Trial("runs/a")
        >>> trial.wait_for_steps([2], timeout=60)
        >>> trial.steps(), trial.modes(), trial.workers()
        ([0, 1, 2], [modes.TRAIN], ['worker_0'])
        >>> trial.mode(2), trial.mode_step(2), trial.global_step("train", 2)
        (modes.TRAIN, 2, 2)
        >>> trial.has_tensor("fc.bias"), trial.collection("biases").tensor_names
        (True, ['fc.bias'])
    """

    def __init__(self, path: PathLike) -> None:
        self.path = check.location("path", path)
        self._run = _store.Run(self.path, Bucket(self.path) if isinstance(self.path, Url) else None)

    def __repr__(self) -> str:
        return f"<tensortap.Trial {str(self.path)!r}>"

    def _repr_html_(self) -> str:
        state = {"live": "Still running", "dead": "Died", "finished": "Finished"}[self._run.state()]
        extent = [
            counted(self._run.step_count(mode.value), f"{mode.name.lower()} step")
            for mode in self.modes()
        ]
        extent += [counted(len(self.tensor_names()), "tensor")]
        extent += [counted(len(self.workers()), "worker")]
        incidents = Findings(self.incidents())
        groups = [
            {"collection": name, "tensors": len(names), "such as": abridged(names)}
            for name, group in self.collections().items()
            if (names := group.tensor_names)
        ]
        return _html.section(
            _html.paragraph(f"{state}, with {', '.join(extent)}.", title=str(self.path)),
            _html.paragraph(f"{counted(len(incidents), 'incident')}. check() runs all rules."),
            incidents._table() if incidents else "",
            _html.table(groups),
        )

    def tensor_names(
        self,
        *,
        step: int | None = None,
        mode: ModeLike | None = None,
        regex: Regex | None = None,
        collection: str | None = None,
    ) -> list[str]:
        """Return the names of the saved tensors, in execution order.

        Args:
            step: List only the tensors that were saved at this step.
            mode: List only those of this mode. Without `step` and `mode`, all modes are listed.
            regex: List only the names that contain a match of this pattern.
            collection: List only the members of this collection. The tensors of "snapshot" are
                listed only in this way.

        Example:
            >>> trial.tensor_names(regex="weight", collection="gradients")
            ['gradient/fc.weight']
        """
        return self._run.tensor_names(
            check.optional_integer("step", step),
            mode_number(mode),
            None if regex is None else check.regex("regex", regex),
            check.optional_text("collection", collection),
        )

    def tensor(self, name: str) -> Tensor:
        """Return the `Tensor` from which to read values and reductions.

        Args:
            name: The tensor's name, or one of its aliases.
        """
        return Tensor(self._run, check.text("name", name))

    def has_tensor(self, name: str) -> bool:
        """Return whether the run has saved this tensor.

        Args:
            name: The tensor's name, or one of its aliases.
        """
        return self._run.has_tensor(check.text("name", name))

    def steps(self, mode: ModeLike | None = None) -> list[int]:
        """Return the steps at which anything was saved.

        Args:
            mode: The mode whose steps to list.
        """
        return self._run.steps(mode_number(mode))

    def modes(self) -> list[Mode]:
        """Return the modes in which anything was saved. GLOBAL is never listed."""
        return [mode for mode in self._saved_modes() if mode is not Mode.GLOBAL]

    def mode(self, global_step: int) -> Mode:
        """Return the mode in which a step ran.

        Args:
            global_step: The step's number among the steps of all modes.
        """
        return Mode(self._run.step(Mode.GLOBAL.value, check.integer("global_step", global_step))[0])

    def mode_step(self, global_step: int) -> int:
        """Return a step's number within its own mode.

        Args:
            global_step: The step's number among the steps of all modes.
        """
        return self._run.step(Mode.GLOBAL.value, check.integer("global_step", global_step))[1]

    def global_step(self, mode: ModeLike, mode_step: int) -> int:
        """Return a step's number among the steps of all modes.

        Args:
            mode: The mode in which the step ran.
            mode_step: The step's number within that mode.
        """
        return self._run.step(as_mode(mode).value, check.integer("mode_step", mode_step))[2]

    def workers(self) -> list[str]:
        """Return the names of the workers, such as "worker_0". Each rank is one worker."""
        return self._run.workers()

    def collections(self) -> dict[str, SavedCollection]:
        """Return the collections that hold at least one saved tensor, by name."""
        members = self._run.collections()
        return {name: SavedCollection(name, names) for name, names in members.items()}

    def collection(self, name: str) -> SavedCollection:
        """Return one collection, with the attributes `name` and `tensor_names`.

        Args:
            name: The collection's name, such as "gradients".
        """
        return SavedCollection(name, self.tensor_names(collection=check.text("name", name)))

    def wait_for_steps(
        self, steps: Iterable[int], mode: ModeLike | None = None, timeout: float | None = None
    ) -> None:
        """Wait until these steps have ended. Raises an error if the run ends first.

        Args:
            steps: The numbers of the steps.
            mode: The mode in which they are counted.
            timeout: Raise a TimeoutError after this many seconds. None waits without a limit.
        """
        if timeout is not None and not isinstance(timeout, int | float):
            check.refuse("timeout", "a number of seconds", timeout)
        self._run.wait_for_steps(check.integers("steps", steps), mode_number(mode), timeout)

    def incidents(self) -> list[Finding]:
        """Return each NaN, spike and reported incident of the run, in step order.

        If an incident reached several ranks, its finding is that of the rank on which it began.

        Example:
            >>> for incident in trial.incidents():
            ...     print(incident.rule, incident.step, incident.layer)
        """
        return Findings(self._run.incidents())

    def first_nonfinite(self) -> Finding | None:
        """Return the watch's finding about the first harmful NaN or Inf, or None.

        Example:
            >>> if finding := trial.first_nonfinite():
            ...     print(finding.step, finding.layer)
        """
        return self._run.first_nonfinite()

    def check(self, rules: RuleLike | Iterable[RuleLike] | None = None) -> list[Finding]:
        """Run rules, and return their findings. Likely causes come before their effects.

        Args:
            rules: Rules, their classes or their names. If one of them lacks its data, this raises
                `MissingDataError`. By default, all built-in rules run, except those that lack data.

        Example:
            >>> trial.check(["nonfinite", tt.rules.DeadRelu(threshold=0.5)])
            []
        """
        # The package's only import circle: rules read a Trial, and this method runs rules.
        from tensortap.rules._check import check_trial

        return Findings(check_trial(self, rules))

    def table(
        self,
        *,
        regex: Regex | None = None,
        collection: str | None = None,
        mode: ModeLike | None = None,
        worker: str | None = None,
        steps: int | Iterable[int] | None = None,
        reductions: str | Iterable[str] | None = None,
    ) -> Table:
        """Return the reductions of many tensors at many steps. This is the fast way to read a run.

        Args:
            regex, collection: Choose the tensors, as for `tensor_names`.
            mode: The mode whose steps to read. GLOBAL reads those of all modes.
            worker: By default the first worker that has each tensor. "all" merges the workers.
            steps: Read only these steps, such as `range(1000, 2000)`.
            reductions: Read only these. By default, all that were saved.

        Example:
            >>> table = trial.table(collection="gradients", reductions="l2")
            >>> largest = table["l2"].max(axis=1)  # For each of table.names.
        """
        from tensortap._query.table import make_table

        chosen = as_mode(mode) if mode is not None else self._default_mode()
        names = self.tensor_names(mode=chosen, regex=regex, collection=collection)
        query = self._query(
            names, chosen, worker=check.optional_text("worker", worker), computes_from_raw=True
        )
        wanted = None if reductions is None else check.texts("reductions", reductions)
        return make_table(query, steps, wanted)

    def to_dataframe(
        self,
        *,
        step: int | None = None,
        mode: ModeLike | None = None,
        regex: Regex | None = None,
        collection: str | None = None,
        worker: str | None = None,
    ) -> pandas.DataFrame:
        """Return a pandas table with a row for each tensor and step, and a column per reduction.

        Args:
            step, regex, collection: Choose the tensors, as for `tensor_names`.
            mode: The mode whose rows to return. GLOBAL returns the rows of all modes.
            worker: By default the first worker that has the tensor. "all" returns all their rows.

        Example:
            >>> trial.to_dataframe(collection="weights")[["tensor", "step", "std"]].shape
            (3, 3)
        """
        from tensortap._query.dataframe import to_dataframe

        chosen = as_mode(mode) if mode is not None else self._default_mode()
        names = self.tensor_names(step=step, mode=chosen, regex=regex, collection=collection)
        step = check.optional_integer("step", step)
        if check.optional_text("worker", worker) == "all":
            return to_dataframe(
                self._query(names, chosen, is_any_worker=True), step, self.workers()
            )
        return to_dataframe(self._query(names, chosen, worker=worker), step, [worker])

    def _query(self, names: Sequence[str], mode: Mode, **others: Any) -> Query:
        """Return a query of what the run held when it was last looked at."""
        from tensortap._query.table import Query

        return Query(self._run, names, mode, self._run.cursor(), **others)

    def _saved_modes(self) -> list[Mode]:
        """Like `modes`, but GLOBAL comes last if a saved step ran without a mode."""
        return [Mode(number) for number in self._run.modes()]

    def _default_mode(self) -> Mode:
        return next(iter(self._saved_modes()), Mode.TRAIN)

    def _training_mode(self) -> Mode:
        return next(filter(is_training, self._saved_modes()), Mode.TRAIN)


def create_trial(path: PathLike) -> Trial:
    """Open a finished or a live run for reading.

    Args:
        path: The folder to which tensortap, or smdebug, recorded the run. It may be a URL that
            begins with s3://, gs:// or az://.

    Example:
        >>> trial = tt.create_trial("runs/a")
    """
    return Trial(path)
