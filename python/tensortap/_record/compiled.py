"""Records module calls within torch.compile.

Dynamo traces each of our hooks to the op `tap`. That op expands to `report` in the forward graph,
and to `report_gradient` in the backward graph. These two decide at run time what the step needs, so
the graph never changes.

They also prevent fusion, which costs too much on an accelerator. So with the light watch, only
saved steps run that graph. For the other steps Dynamo compiles a second graph, in which our hooks
leave nothing. The calls of roots and loss modules are then reported after the graph has run.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.weak import WeakIdKeyDictionary

from tensortap import _capture  # noqa: F401  It defines the two ops.
from tensortap._record import call_arguments, torch_internals
from tensortap._record.sources import Reporter
from tensortap._record.tensors import flatten_traced
from tensortap._record.torch_internals import constant_when_traced, traced_graph, version_of

_Keyed = list[tuple[str, Tensor]]
_KeyedOrHidden = tuple[tuple[str, Tensor | None], ...]

# It takes the place of a tensor that stays within the graph. Its elements cannot be read.
_HIDDEN = torch.empty(0, device="meta")


@dataclass
class GraphChoice:
    """Whether the next forward pass must report its layers, in training mode and in eval mode.

    Dynamo guards on these flags, so they choose between the two graphs.
    """

    has_two_graphs: bool
    update: Callable[..., None]  # It sets the flags for the next forward pass.
    first_root: Callable[[], nn.Module | None] = lambda: None
    in_training: bool = True
    in_eval: bool = True

    def reports_layers(self) -> bool:
        if not self.has_two_graphs:
            return True
        root = self.first_root()
        return self.in_training if root is None or root.training else self.in_eval


@dataclass
class TracedModule:
    """What Dynamo needs to trace one module's hooks. It compiles anew if a flag changes."""

    handle: Tensor
    choice: GraphChoice
    is_needed: bool = True
    saves_inputs: bool = False
    is_root: bool = False
    report_before: Callable[..., None] | None = None
    report_after: Callable[..., None] | None = None
    report_arguments: Callable[..., None] | None = None

    def report_after_graphs(self, before: Reporter, after: Reporter) -> None:
        """Report this module even on steps whose graph reports no layers."""
        self.report_before = lambda inputs, _outputs: before(None, inputs)
        self.report_after = lambda inputs, outputs: after(None, inputs, outputs)

    def describe_after_graphs(self, describe: Callable[[str], None]) -> None:
        """A snapshot needs the arguments that are no tensors too, and only the trace has those."""
        self.report_arguments = lambda traced, *_: describe(call_arguments.as_json(traced))


def trace_call(
    traced: TracedModule, after: bool, args: object, kwargs: object, output: object
) -> None:
    """What a hook does while Dynamo traces it."""
    in_graph = not _graph_skips_layers() and traced.choice.reports_layers()
    if not in_graph and _skip_layers():
        return
    report_later = traced.report_after if after else traced.report_before
    if not (traced.is_needed if in_graph else report_later is not None) or not _graph_can_report():
        return
    inputs, outputs = flatten_traced(args) + flatten_traced(kwargs), flatten_traced(output)
    if in_graph:
        keys, tensors = [key for key, _ in inputs + outputs], [one for _, one in inputs + outputs]
        torch.ops.tensortap.tap(
            traced.handle, after, tensors, keys, len(inputs), traced.saves_inputs
        )
        if after and traced.is_root and traced.choice.has_two_graphs:
            _call_after_graph(traced.choice.update, [], [], False)
    elif report_later is not None:
        _call_after_graph(report_later, inputs, outputs, traced.is_root)
    if not after and traced.report_arguments is not None:
        described = call_arguments.describe_traced(args, kwargs, inputs)
        _call_after_graph(functools.partial(traced.report_arguments, described), [], [], False)


@constant_when_traced
def _graph_skips_layers() -> bool:
    """Once one of a recorder's calls is left out of a graph, so are all its later calls.

    That keeps them in order. It also spares Dynamo a guard on the flags for each layer, which would
    cost more than the light watch does.
    """
    recorder = torch_internals.traced_local("traced").choice.update
    return recorder in vars(traced_graph()).get("_tensortap_skips", ())


@constant_when_traced
def _skip_layers() -> bool:
    """Returns whether this module needs no report after the graph either."""
    torch_internals.allow_twice_the_graphs()
    traced = torch_internals.traced_local("traced")
    vars(traced_graph()).setdefault("_tensortap_skips", set()).add(traced.choice.update)
    return traced.report_after is None


_graph_can_report = constant_when_traced(torch_internals.graph_allows_effects)
_queue_after_graph = constant_when_traced(torch_internals.queue_after_graph)


def _call_after_graph(
    report: Callable[..., None], inputs: _Keyed, outputs: _Keyed, is_root: bool
) -> None:
    """Has `report(inputs, outputs)` called after the graph has run, with two dictionaries."""
    _queue((_run_queued_calls, report, tuple(inputs), tuple(outputs)), is_root)


def _queue(_call: tuple[Any, ...], is_root: bool) -> None:
    # Dynamo would replace an argument by a constant, so the variable is passed by its name.
    _queue_after_graph("_call", is_root)


def _run_queued_calls(
    *calls: tuple[Callable[..., None], bool, _KeyedOrHidden, _KeyedOrHidden],
) -> None:
    for report, grad_enabled, inputs, outputs in calls:
        if grad_enabled == torch.is_grad_enabled():
            report(_as_dict(inputs), _as_dict(outputs))
        else:
            with torch.set_grad_enabled(grad_enabled):
                report(_as_dict(inputs), _as_dict(outputs))


def _as_dict(tensors: _KeyedOrHidden) -> dict[str, Tensor]:
    return {key: _HIDDEN if tensor is None else tensor for key, tensor in tensors}


def _local(tensor: Tensor) -> Tensor:
    return torch_internals.local_part(tensor)[0]


def _tap(
    handle: Tensor,
    after: bool,
    tensors: list[Tensor],
    keys: list[str],
    input_count: int,
    saves_inputs: bool,
) -> None:
    # For each tensor that this graph has reported: that report, its place there, and its version.
    tracer = get_proxy_mode()
    reported = vars(tracer).setdefault("_tensortap", WeakIdKeyDictionary()) if tracer else {}
    readable = [i for i, tensor in enumerate(tensors) if _is_plain(_local(tensor))]
    distinct = list({id(tensors[i]): tensors[i] for i in readable}.values())
    place_of = {id(tensor): place for place, tensor in enumerate(distinct)}
    outputs = {id(tensor) for tensor in tensors[input_count:]}

    facts: list[int] = []
    earlier_reports: list[Tensor] = []
    for tensor in distinct:
        earlier = reported.get(tensor)
        wanted = earlier is None or saves_inputs or id(tensor) in outputs
        # Without a tracer, as with the eager backend, a hook on a leaf would stay there for ever.
        can_follow = tensor.requires_grad and (tracer is not None or not tensor.is_leaf)
        facts.append(int(wanted and can_follow and torch.is_grad_enabled()))
        if earlier is None:
            facts += [-1, 0, 0]
        else:
            facts += [len(earlier_reports), earlier[1], version_of(tensor) - earlier[2]]
            earlier_reports.append(earlier[0])

    parts = [_local(tensor) for tensor in distinct]
    node_count = len(tracer.tracer.graph.nodes) if tracer else 0
    report = torch.ops.tensortap.report(
        handle,
        after,
        torch.is_grad_enabled(),
        parts,
        facts,
        earlier_reports,
        [keys[i] for i in readable],
        [place_of[id(tensors[i])] for i in readable],
        sum(i < input_count for i in readable),
    )
    if tracer:
        _never_repeat(tracer.tracer.graph, node_count)
    for place, tensor in enumerate(distinct):
        reported[tensor] = report, place, version_of(tensor)
        if facts[4 * place]:
            _follow_gradient(tensor, report, place)


def _never_repeat(graph: torch.fx.Graph, first: int) -> None:
    """Keeps a checkpoint from running these nodes again in the backward graph."""
    for node in itertools.islice(reversed(graph.nodes), len(graph.nodes) - first):
        node.meta.pop("recompute", None)
        if isinstance(node.meta.get("val"), Tensor):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _follow_gradient(tensor: Any, report: Tensor, place: int) -> None:
    def send(gradient: Tensor | None) -> None:
        if gradient is not None and _is_plain(local := _local(gradient)):
            torch.ops.tensortap.report_gradient(report, place, local)

    base = torch_internals.base_of(tensor)
    if base is None or base.is_leaf or not _is_reshaped(tensor, base):
        tensor.register_hook(send)
        return
    # An in-place op on a view cuts its node out of the graph, and only the base's is left.
    twin, version = tensor.detach(), version_of(tensor)
    tensor.register_hook(lambda gradient: send(gradient) if version_of(twin) == version else None)
    base.register_hook(
        lambda gradient: send(gradient.reshape(twin.shape)) if version_of(twin) != version else None
    )


def _is_reshaped(view: Tensor, base: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    same_size = statically_known_true(view.numel() == base.numel())
    return same_size and view.dtype == base.dtype and view.is_contiguous() and base.is_contiguous()


def _is_plain(tensor: Tensor) -> bool:
    """Our ops cannot take a subclass other than those that `_local` unwraps."""
    return not hasattr(tensor, "__tensor_flatten__")


def _fake_report(handle: Tensor, *_: Any) -> Tensor:
    # Inductor calls this while it compiles the graph. It would otherwise record a small CUDA graph
    # between every two reports, which is slower than none and takes memory.
    torch_internals.disable_cuda_graphs("tensortap records this step's layers")
    return handle.new_empty(1)


_library: Any = torch.library.Library("tensortap", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(
    "tap(Tensor handle, bool after, Tensor[] tensors, str[] keys, int input_count, "
    "bool saves_inputs) -> ()"
)
_library.impl("tap", _tap, "CompositeImplicitAutograd")
torch.fx.node.has_side_effect(torch.ops.tensortap.tap)
torch.library.register_fake("tensortap::report", _fake_report, lib=_library)
torch.library.register_fake("tensortap::report_gradient", lambda *_: None, lib=_library)
for _name in ("report", "report_gradient"):
    torch_internals.keep_in_order(_library, f"tensortap::{_name}")
torch_internals.run_outside_graphs(_run_queued_calls)
