"""Tells a script that imports smdebug's profiler what to use in its place."""

from tensortap.smdebug._checks import NO_PROFILER

raise ImportError(NO_PROFILER, name=__name__)
