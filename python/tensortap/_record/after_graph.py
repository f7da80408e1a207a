"""Reports a model's call after a compiled graph has run, so that the graph holds nothing of ours.

Dynamo can already move a `print` behind the graph. This puts our call on the same list.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensortap._record.dynamo import constant_when_traced, run_outside_graphs, traced_graph

Keyed = list[tuple[str, Tensor]]
_Given = tuple[tuple[str, Tensor | None], ...]
_Call = tuple[Callable[..., None], bool, _Given, _Given]
# Takes the place of a tensor that stays within the graph. Its elements cannot be read.
_UNSEEN = torch.empty(0, device="meta")


def call_after_graph(
    report: Callable[..., None], inputs: Keyed, outputs: Keyed, *, is_root: bool = False
) -> None:
    """While Dynamo traces: has `report(inputs, outputs)` called later, with two dictionaries."""
    _queue((_run_calls, report, tuple(inputs), tuple(outputs)), is_root)


def _queue(_values: tuple[Any, ...], is_root: bool) -> None:
    _queue_callers_values(is_root)


@constant_when_traced
def _queue_callers_values(is_root: bool) -> bool:
    """Dynamo would pass us real tensors, so its own variables are taken from the caller's frame."""
    from torch._dynamo.variables import ConstantVariable, TupleVariable

    graph = traced_graph()
    if graph.current_tracer.parent is not None:  # No tensor can leave a checkpoint's subgraph.
        return False
    run, report, inputs, outputs = graph.current_tx.symbolic_locals["_values"].items
    # torch.compile(model) returns the model's outputs anyway. A function may not, and then making
    # them outputs of the graph would cost time and memory.
    frame = graph.root_tx.f_code
    returns_all = is_root and frame.co_filename == torch._dynamo.external_utils.__file__

    def available(pairs: Any) -> Any:
        kept: list[Any] = []
        for key, tensor in (pair.items for pair in pairs.items):
            is_number = tensor.as_proxy().node.meta["example_value"].dim() == 0
            if returns_all or is_number or tensor.source is not None:
                kept.append(TupleVariable([key, tensor]))
            elif tensor.dtype.is_floating_point:
                kept.append(TupleVariable([key, ConstantVariable.create(None)]))
        return TupleVariable(kept)

    grad_enabled = ConstantVariable.create(torch.is_grad_enabled())
    # All calls are arguments of one, so that none can remove the hooks that lead to a later one.
    calls = vars(graph).setdefault("_tensortap_calls", [])
    if not calls:
        graph.root_tx.debug_locals.append((run, calls))
    calls.append(TupleVariable([report, grad_enabled, available(inputs), available(outputs)]))
    return True


def _run_calls(*calls: _Call) -> None:
    for report, grad_enabled, inputs, outputs in calls:
        if grad_enabled == torch.is_grad_enabled():
            report(_as_dict(inputs), _as_dict(outputs))
        else:
            with torch.set_grad_enabled(grad_enabled):
                report(_as_dict(inputs), _as_dict(outputs))


def _as_dict(given: _Given) -> dict[str, Tensor]:
    return {key: _UNSEEN if tensor is None else tensor for key, tensor in given}


run_outside_graphs(_run_calls)
