"""The tensors that a rule needs at one step."""

from collections.abc import Iterable

from tensortap.smdebug.core.tensor import Tensor
from tensortap.smdebug.exceptions import SMDebugValueError
from tensortap.smdebug.trials.trial import Trial

__all__ = ["RequiredTensors"]


class RequiredTensors:
    """The tensors and global steps that a rule needs, for each of its trials.

    Args:
        base_trial, other_trials: As for `Rule`.

    Example:
        >>> required = RequiredTensors(smd.create_trial("runs/a"))
        >>> required.add("loss", steps=[0, 1])
        >>> required.fetch()
        >>> required.get_names(), required.get_tensor_steps("loss")
        (['loss'], [0, 1])
    """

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
        """Require a tensor at some steps.

        Args:
            name, steps: The tensor's name, and the global steps.
            trial: One of the rule's trials. By default, the base trial.
            should_match_regex: Treat `name` as a pattern, and require every tensor that matches.
        """
        trial, steps = trial or self.base_trial, list(steps)
        names = trial.tensor_names(regex=name) if should_match_regex else [trial.tensor(name).name]
        for match in names:
            self._of(trial).setdefault(match, []).extend(steps)

    def get(self, trial: Trial | None = None) -> list[Tensor]:
        """Return the required tensors.

        Args:
            trial: One of the rule's trials. By default, the base trial.
        """
        return [(trial or self.base_trial).tensor(name) for name in self._of(trial)]

    def get_names(self, trial: Trial | None = None) -> list[str]:
        """Return the names of the required tensors.

        Args:
            trial: One of the rule's trials. By default, the base trial.
        """
        return list(self._of(trial))

    def get_tensor_steps(self, name: str, trial: Trial | None = None) -> list[int]:
        """Return the steps at which a tensor is required.

        Args:
            name: The tensor's name.
            trial: One of the rule's trials. By default, the base trial.
        """
        return self._of(trial)[name]

    def clear(self) -> None:
        """Forget all requirements."""
        for steps in self._steps.values():
            steps.clear()

    def fetch(self) -> None:
        """Wait for the required steps. Raises if a tensor was not saved at a step that needs it."""
        for trial, by_name in self._steps.items():
            trial.wait_for_steps(sorted({step for steps in by_name.values() for step in steps}))
            for name, steps in by_name.items():
                for step in steps:
                    trial.tensor(name).workers(step)

    def _of(self, trial: Trial | None) -> dict[str, list[int]]:
        if trial is not None and trial not in self._steps:
            raise SMDebugValueError(f"the rule does not know {trial!r}. Add it to other_trials.")
        return self._steps[trial or self.base_trial]
