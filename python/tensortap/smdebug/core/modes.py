"""The modes of a step, with smdebug's numbers."""

import enum

__all__ = ["ModeKeys"]


class ModeKeys(enum.Enum):
    """Steps run in GLOBAL until a mode is set. In reading, GLOBAL numbers all steps."""

    TRAIN = 1
    EVAL = 2
    PREDICT = 3
    GLOBAL = 4
