"""The modes of a step, with smdebug's numbers."""

import enum

__all__ = ["ModeKeys"]


class ModeKeys(enum.Enum):
    """Steps run in GLOBAL until a mode is set. When reading, GLOBAL numbers the steps of all modes.

    Example:
        >>> smd.create_trial("runs/a").steps(ModeKeys.TRAIN)
        [0, 1, 2]
    """

    TRAIN = 1
    EVAL = 2
    PREDICT = 3
    GLOBAL = 4
