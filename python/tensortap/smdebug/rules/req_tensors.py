"""The tensors that a rule needs at one step."""

from collections.abc import Iterable

from tensortap.smdebug.core.tensor import Tensor
from tensortap.smdebug.exceptions import SMDebugValueError
from tensortap.smdebug.trials.trial import Trial

__all__ = ["RequiredTensors"]


class RequiredTensors:
    """Names and global steps, by trial. `trial` defaults to the base trial."""

    def __init__(self, base_trial: Trial, other_trials: Iterable[Trial] | None = None) -> None:
        self.base_trial = base_trial
        self._steps: dict[Trial, dict[str, list[int]]] = {
            trial: {} for trial in (base_trial, *(other_trials or ()))
        }

    def add(
        self,
        name: str,
        steps: Iterable[int],
        trial: Trial | None = None,
        should_match_regex: bool = False,
    ) -> None:
        trial, steps = trial or self.base_trial, list(steps)
        names = trial.tensor_names(regex=name) if should_match_regex else [trial.tensor(name).name]
        for match in names:
            self._of(trial).setdefault(match, []).extend(steps)

    def get(self, trial: Trial | None = None) -> list[Tensor]:
        return [(trial or self.base_trial).tensor(name) for name in self._of(trial)]

    def get_names(self, trial: Trial | None = None) -> list[str]:
        return list(self._of(trial))

    def get_tensor_steps(self, name: str, trial: Trial | None = None) -> list[int]:
        return self._of(trial)[name]

    def clear(self) -> None:
        for steps in self._steps.values():
            steps.clear()

    def fetch(self) -> None:
        """Wait for the steps. Raises if a tensor was not saved at one of its own."""
        for trial, by_name in self._steps.items():
            trial.wait_for_steps(sorted({step for steps in by_name.values() for step in steps}))
            for name, steps in by_name.items():
                for step in steps:
                    trial.tensor(name).workers(step)

    def _of(self, trial: Trial | None) -> dict[str, list[int]]:
        if trial is not None and trial not in self._steps:
            raise SMDebugValueError(f"the rule does not know {trial!r}. Add it to other_trials.")
        return self._steps[trial or self.base_trial]
