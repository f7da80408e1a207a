"""Tells a recorder when a CUDA graph is replayed, since no hook runs then."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from tensortap._capture import Recorder

_followers: weakref.WeakSet[Replays] = weakref.WeakSet()


class Replays:
    def __init__(self, recorder: Recorder, deliver: Callable[[], None]) -> None:
        self._recorder = recorder
        self._deliver = deliver

    def follow_if_capturing(self) -> None:
        """Torch has no hook for a capture's end, so the method is wrapped once it is needed."""
        if not self._recorder.is_capturing():
            return
        _followers.add(self)
        graph_class: Any = torch.cuda.CUDAGraph
        if not hasattr(graph_class.capture_end, "_tells_tensortap"):
            graph_class.capture_end = _with_notice(graph_class.capture_end)

    def stop(self) -> None:
        _followers.discard(self)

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
            if (follower := weak_self()) in _followers and follower is not None:
                follower._recorder.on_replay(number)
                follower._deliver()

        replay._is_tensortaps = True  # type: ignore[attr-defined]
        graph.replay = replay


def _with_notice(capture_end: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(capture_end)
    def end_and_tell(graph: Any) -> None:
        if hasattr(vars(graph).get("replay"), "_is_tensortaps"):  # From before a reset().
            del graph.replay
        try:
            capture_end(graph)
        finally:
            for follower in list(_followers):
                follower.end_capture(graph)

    end_and_tell._tells_tensortap = True  # type: ignore[attr-defined]
    return end_and_tell
