"""Replaces itself with the recorder library for this torch. See Note [The recorder library]."""

import sys

from tensortap._library import load

sys.modules[__name__] = load()
