"""The modes of a step."""

import enum


class modes(enum.Enum):
    """A step runs in TRAIN, EVAL or PREDICT mode, and each mode counts its own steps.

    When reading, GLOBAL numbers the steps of all modes in the order in which they ran. It is also
    the mode of the steps of an smdebug script that sets no mode.

    Example:
        >>> trial.steps(tt.modes.GLOBAL)
        [0, 1, 2]
    """

    TRAIN = 0
    EVAL = 1
    PREDICT = 2
    GLOBAL = 3

    def __repr__(self) -> str:
        return str(self)


ModeLike = modes | str


def is_training(mode: modes) -> bool:
    """Steps that ran without a mode count as training steps."""
    return mode in (modes.TRAIN, modes.GLOBAL)
