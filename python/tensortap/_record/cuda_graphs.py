"""Tells a recorder when a CUDA graph is replayed, since no hook runs then."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from tensortap._capture import Recorder

_reporters: weakref.WeakSet[ReplayReporter] = weakref.WeakSet()


class ReplayReporter:
    """Wraps the `replay` method of each graph in which its recorder has seen a module call."""

    def __init__(self, recorder: Recorder, deliver: Callable[[], None]) -> None:
        self._recorder = recorder
        self._deliver = deliver

    def follow_if_capturing(self) -> None:
        """Torch has no hook for the end of a capture, so we wrap that method once we need it."""
        if not self._recorder.is_capturing():
            return
        _reporters.add(self)
        graph_class: Any = torch.cuda.CUDAGraph
        if not hasattr(graph_class.capture_end, "_tells_tensortap"):
            graph_class.capture_end = _reporting(graph_class.capture_end)

    def stop(self) -> None:
        _reporters.discard(self)

    def end_capture(self, graph: Any) -> None:
        if (number := self._recorder.end_capture()) is None:
            return
        # The graph owns this function, which must not keep the graph or the recorder alive.
        weak_graph, weak_self = weakref.ref(graph), weakref.ref(self)
        earlier = vars(graph).get("replay")

        def replay() -> None:
            if earlier is not None:
                earlier()
            elif (alive := weak_graph()) is not None:
                type(alive).replay(alive)
            if (reporter := weak_self()) in _reporters and reporter is not None:
                reporter._recorder.on_replay(number)
                reporter._deliver()

        replay._is_tensortaps = True  # type: ignore[attr-defined]
        graph.replay = replay


def _reporting(capture_end: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(capture_end)
    def end_and_report(graph: Any) -> None:
        if hasattr(vars(graph).get("replay"), "_is_tensortaps"):  # The graph was reset.
            del graph.replay
        try:
            capture_end(graph)
        finally:
            for reporter in list(_reporters):
                reporter.end_capture(graph)

    end_and_report._tells_tensortap = True  # type: ignore[attr-defined]
    return end_and_report
