"""Reading a run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from tensortap import _arguments as check
from tensortap import _store
from tensortap._arguments import PathLike, Regex
from tensortap._errors import NotFoundError
from tensortap._finding import Finding
from tensortap._modes import ModeLike, as_mode, is_training, mode_number
from tensortap._modes import modes as Mode
from tensortap._query.tensor import Tensor

if TYPE_CHECKING:
    import pandas

    from tensortap.rules._check import RuleLike

T = TypeVar("T")


@dataclass(frozen=True)
class SavedCollection:
    name: str
    tensor_names: list[str]


class Trial:
    """A finished or a live run. Each call sees what a live run has written so far.

    `mode` defaults to TRAIN, or for a run with no TRAIN step, to its first mode.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = check.path("path", path)
        self._run = _store.Run(self.path)
        self._run.warn()

    def __repr__(self) -> str:
        return f"<tensortap.Trial {str(self.path)!r}>"

    def tensor_names(
        self,
        *,
        step: int | None = None,
        mode: ModeLike | None = None,
        regex: Regex | None = None,
        collection: str | None = None,
    ) -> list[str]:
        """The names in execution order. With neither `step` nor `mode`, those of all modes."""
        return self._warned(
            self._run.tensor_names(
                check.optional_integer("step", step),
                mode_number(mode),
                None if regex is None else check.regex("regex", regex),
                check.optional_text("collection", collection),
            )
        )

    def tensor(self, name: str) -> Tensor:
        return Tensor(self._run, check.text("name", name))

    def has_tensor(self, name: str) -> bool:
        return self._warned(self._run.has_tensor(check.text("name", name)))

    def steps(self, mode: ModeLike | None = None) -> list[int]:
        """The steps at which something was saved."""
        return self._warned(self._run.steps(mode_number(mode)))

    def modes(self) -> list[Mode]:
        return [mode for mode in self._saved_modes() if mode is not Mode.GLOBAL]

    def mode(self, global_step: int) -> Mode:
        return Mode(self._run.step(Mode.GLOBAL.value, check.integer("global_step", global_step))[0])

    def mode_step(self, global_step: int) -> int:
        return self._run.step(Mode.GLOBAL.value, check.integer("global_step", global_step))[1]

    def global_step(self, mode: ModeLike, mode_step: int) -> int:
        return self._run.step(as_mode(mode).value, check.integer("mode_step", mode_step))[2]

    def workers(self) -> list[str]:
        return self._warned(self._run.workers())

    def collections(self) -> dict[str, SavedCollection]:
        """The collections that hold a tensor, by name."""
        members = self._warned(self._run.collections())
        return {name: SavedCollection(name, names) for name, names in members.items()}

    def collection(self, name: str) -> SavedCollection:
        return SavedCollection(name, self.tensor_names(collection=check.text("name", name)))

    def wait_for_steps(
        self, steps: Iterable[int], mode: ModeLike | None = None, timeout: float | None = None
    ) -> None:
        """Return once these steps have ended. Raises if the run ends first, or time runs out."""
        if timeout is not None and not isinstance(timeout, int | float):
            check.refuse("timeout", "a number of seconds", timeout)
        self._run.wait_for_steps(check.integers("steps", steps), mode_number(mode), timeout)
        self._run.warn()

    def first_nonfinite(self) -> Finding | None:
        """Where the watch saw the first harmful NaN or Inf made."""
        return self._warned(self._run.first_nonfinite())

    def check(self, rules: RuleLike | Iterable[RuleLike] | None = None) -> list[Finding]:
        """The findings of `rules`, given as Rules or by name; causes come before their effects.

        By default, of the built-in rules that the saved data allows. A rule that was asked for and
        lacks its data raises an error that says what to record.
        """
        from tensortap.rules._check import as_rules, default_rules, run_rules

        outcome = run_rules(self, default_rules() if rules is None else as_rules(rules))
        if rules is not None and outcome.skipped:
            raise next(iter(outcome.skipped.values()))
        return outcome.findings

    def to_dataframe(
        self,
        *,
        step: int | None = None,
        mode: ModeLike | None = None,
        regex: Regex | None = None,
        collection: str | None = None,
        worker: str | None = None,
    ) -> pandas.DataFrame:
        """A row for each tensor and step, and a column for each reduction. Needs pandas.

        `modes.GLOBAL` gives the rows of all modes, and `worker="all"` those of all workers.
        """
        from tensortap._query.dataframe import to_dataframe

        chosen = as_mode(mode) if mode is not None else self._default_mode()
        names = self.tensor_names(step=step, mode=chosen, regex=regex, collection=collection)
        return to_dataframe([self.tensor(name) for name in names], step, chosen, worker)

    def _saved_modes(self) -> list[Mode]:
        """With GLOBAL last, if a saved step ran in no mode."""
        return [Mode(number) for number in self._warned(self._run.modes())]

    def _default_mode(self) -> Mode:
        return next(iter(self._saved_modes()), Mode.TRAIN)

    def _training_mode(self) -> Mode:
        return next(filter(is_training, self._saved_modes()), Mode.TRAIN)

    def _step_count(self, mode: Mode) -> int:
        """One more than the number of the last step that has ended, saved or not."""
        # The reader only tells whether a given step has ended: gallop from the last saved one.
        last, stride = max(self.steps(mode), default=-1), 1
        while stride:
            try:
                self._run.step(mode.value, last + stride)
            except NotFoundError:
                stride //= 2
            else:
                last, stride = last + stride, stride * 2
        return last + 1

    def _warned(self, result: T) -> T:
        self._run.warn()
        return result


def create_trial(path: PathLike) -> Trial:
    """Open the run in the folder `path`, finished or live. smdebug may have written it."""
    return Trial(path)
