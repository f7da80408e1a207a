"""Controls when a trial looks for new steps."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from tensortap.smdebug.trials.trial import Trial

__all__ = ["no_refresh", "refresh"]

Trials = TypeVar("Trials", bound=Trial | list[Trial])


@contextlib.contextmanager
def _refreshing(trials: Trials, on: bool) -> Iterator[Trials]:
    given: Trial | list[Trial] = trials
    before = [(one, one.dynamic_refresh) for one in (given if isinstance(given, list) else [given])]
    for trial, _ in before:
        trial.dynamic_refresh = on
    try:
        yield trials
    finally:
        for trial, was_on in before:
            trial.dynamic_refresh = was_on


def no_refresh(trials: Trials) -> contextlib.AbstractContextManager[Trials]:
    """Within this context, trials show only the steps that they have already seen.

    Args:
        trials: A trial, or a list of them.

    Example:
        >>> with no_refresh(smd.create_trial("runs/a")) as trial:
        ...     steps = trial.steps()
    """
    return _refreshing(trials, False)


def refresh(trials: Trials) -> contextlib.AbstractContextManager[Trials]:
    """Within this context, trials look for new steps at each query.

    Args:
        trials: A trial, or a list of them.

    Example:
        >>> with refresh(smd.create_trial("runs/a")) as trial:
        ...     steps = trial.steps()
    """
    return _refreshing(trials, True)
