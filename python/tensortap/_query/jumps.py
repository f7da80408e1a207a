"""Decides how large an error rounding can explain. docs/compare.md gives the reasons."""

from __future__ import annotations

import math
import statistics
from collections import deque
from dataclasses import dataclass, field

from tensortap._query.distances import Distance

# The relative error that a layer's own rounding can give it.
_FLOORS = {"float8": 0.5, "bfloat16": 0.05, "float16": 0.008, "float32": 1e-4, "float64": 1e-12}
_GROWTH = 6
"""A layer can multiply the error that reaches it by this much."""
_RECENT = 16
_GRADIENTS = ("gradient", "activation_gradient")
_STATE = ("parameter", "buffer")
_OF_OPTIMIZER = ("optimizer_state", "update")


@dataclass
class Limits:
    """Goes through the steps of two runs in order, and through each step in execution order."""

    _floor: float = 0.0
    _largest: float = 0.0
    """The largest error of all earlier steps."""
    _of_gradients: dict[str, float] = field(default_factory=dict)
    _of_state: dict[str, float] = field(default_factory=dict)

    def of_step(self, distances: list[Distance], follows_directly: bool) -> list[float]:
        """Return each tensor's largest explained error. It is Inf for one that is not judged."""
        dtypes = {dtype for one in distances for dtype in one.dtypes}
        floors = [f for name, f in _FLOORS.items() if any(d.startswith(name) for d in dtypes)]
        self._floor = max(self._floor, *floors, _FLOORS["float32"] * (not floors))
        usual = {kind: _usual_size(distances, kind) for kind in (*_GRADIENTS, *_STATE)}
        recent: deque[float] = deque([0.0], _RECENT)
        limits: list[float] = []
        of_state, largest, in_backward = 0.0, 0.0, False
        for one in distances:
            kind = one.a.kind
            # A gradient that cancels out is only rounding error, so it is judged by the others.
            weight = min(_size(one) / usual[kind], 1) if usual.get(kind) else 1
            if kind in _STATE:
                limit = self._of_parameter(one, follows_directly)
            elif kind in _OF_OPTIMIZER:
                limit = self._after_update(one.a.name.split("/")[1])
            elif not any("float" in dtype or "complex" in dtype for dtype in one.dtypes):
                limit = math.inf if max(*recent, of_state) > 0 else 0  # Rounding can flip an index.
            else:
                if kind in _GRADIENTS and not in_backward:
                    in_backward = True
                    recent.append(_through_the_loss(distances[: len(limits)], max(recent)))
                limit = max(self._floor, _GROWTH * max(*recent, of_state))
                # These are sums, whose terms may nearly cancel.
                limit *= _GROWTH if one.count == 1 else 3 if kind in _GRADIENTS else 1
            is_judged = one.source is not None and not one.is_mask and weight > 0
            limits.append(limit / weight if is_judged else math.inf)
            if not is_judged:
                continue
            if kind in _STATE:
                self._of_state[one.a.name] = one.error
                of_state = max(of_state, one.error * weight)
            elif kind not in _OF_OPTIMIZER and one.count > 1:
                recent.append(one.error * weight)
            if kind == "gradient":
                name = one.a.name.removeprefix("gradient/")
                self._of_gradients[name] = max(self._of_gradients.get(name, 0), one.error)
            largest = max(largest, one.error * weight)
        self._largest = max(self._largest, largest)
        return limits

    def _of_parameter(self, one: Distance, follows_directly: bool) -> float:
        if self._largest == 0:
            return self._floor
        if not follows_directly:  # Training multiplies an error by any factor, given some steps.
            return math.inf
        return max(_GROWTH * self._of_state.get(one.a.name, 0), self._after_update(one.a.name))

    def _after_update(self, name: str) -> float:
        """Adam takes the sign of a small gradient, which turns an error of e into sqrt(e)."""
        error = self._of_gradients.get(name, math.inf if self._largest else 0)
        return max(self._floor, _GROWTH * math.sqrt(error))


def _size(one: Distance) -> float:
    return (one.norms[0] or one.norms[1]) / math.sqrt(one.count)


def _usual_size(distances: list[Distance], kind: str) -> float:
    sizes = [_size(one) for one in distances if one.a.kind == kind and one.source]
    return statistics.median(sizes) if sizes else 0


def _through_the_loss(forward: list[Distance], level: float) -> float:
    """A softmax turns the absolute error of the logits into a relative one of their gradient."""
    outputs = [one for one in forward if one.a.kind == "output" and one.source and one.count > 1]
    gaps = [one.gap / math.sqrt(one.count) for one in outputs[-2:] if not one.is_mask]
    return max([_GROWTH * level, *gaps])
