"""Records module calls within torch.compile.

Dynamo traces our hooks into one `tap` each. That expands to a `report`, and to a `report_gradient`
in the backward graph. These two decide at run time what the step needs, so the graph never changes.

That costs too much on an accelerator. There, and with the light watch, only saved steps run that
graph. For the other steps Dynamo compiles a second one, in which our hooks leave nothing.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._library.effects import EffectType
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.weak import WeakIdKeyDictionary

from tensortap import _capture  # noqa: F401  It defines the two ops.
from tensortap._record.after_graph import call_after_graph
from tensortap._record.dynamo import allow_twice_the_graphs, constant_when_traced, traced_graph
from tensortap._record.flatten import flatten_traced
from tensortap._record.shards import local_part


@dataclass
class NextForward:
    """Whether the next forward must report its layers, if the model is in training or eval mode.

    Dynamo guards on these flags, so they choose between the two graphs.
    """

    can_differ: bool
    update: Callable[..., None]
    first_root: Callable[[], nn.Module | None] = lambda: None
    in_training: bool = True
    in_eval: bool = True

    def reports(self) -> bool:
        if not self.can_differ:
            return True
        root = self.first_root()
        return self.in_training if root is None or root.training else self.in_eval


@dataclass
class Site:
    """What a module's hooks give to a graph. Dynamo compiles anew if a flag changes."""

    handle: Tensor
    next_forward: NextForward
    is_wanted: bool = True
    saves_inputs: bool = False
    is_root: bool = False
    # Only for roots and loss modules, which are reported at every step.
    report_before: Callable[..., None] | None = None
    report_after: Callable[..., None] | None = None


def trace_call(site: Site, after: bool, args: object, kwargs: object, output: object) -> None:
    reports = not _is_known_to_be_skipped() and site.next_forward.reports()
    if not reports and _skip_the_other_layers():
        return
    report_later = site.report_after if after else site.report_before
    if not (site.is_wanted if reports else report_later is not None) or not _graph_can_report():
        return
    inputs, outputs = flatten_traced(args) + flatten_traced(kwargs), flatten_traced(output)
    if reports:
        keys, tensors = [key for key, _ in inputs + outputs], [one for _, one in inputs + outputs]
        torch.ops.tensortap.tap(site.handle, after, tensors, keys, len(inputs), site.saves_inputs)
        if after and site.is_root and site.next_forward.can_differ:
            call_after_graph(site.next_forward.update, [], [])
    elif report_later is not None:
        call_after_graph(report_later, inputs, outputs, is_root=site.is_root)


def _callers_site() -> Site:
    """Passing it as an argument would have Dynamo guard on it."""
    variable = traced_graph().current_tx.symbolic_locals["site"]
    site: Site = variable.value if variable.is_realized() else variable.peek_value()
    return site


@constant_when_traced
def _is_known_to_be_skipped() -> bool:
    """Once one call is left out of the graph, so are the recorder's later ones.

    That keeps them in order. It also spares a guard on the flags for each layer, which would cost
    more than the light watch.
    """
    return _callers_site().next_forward.update in vars(traced_graph()).get("_tensortap_skips", ())


@constant_when_traced
def _skip_the_other_layers() -> bool:
    """Says whether this layer needs no report after the graph either."""
    allow_twice_the_graphs()
    site = _callers_site()
    vars(traced_graph()).setdefault("_tensortap_skips", set()).add(site.next_forward.update)
    return site.report_after is None


@constant_when_traced
def _graph_can_report() -> bool:
    """Ops with effects break torch.cond, vmap and all other such constructs but the checkpoint."""
    from torch._higher_order_ops.wrap import tag_activation_checkpoint

    if torch.compiler.is_exporting() or torch._C._functorch.peek_interpreter_stack() is not None:
        return False
    tracer = traced_graph().current_tracer
    while tracer.parent is not None and tracer.source_target is tag_activation_checkpoint:
        tracer = tracer.parent
    return tracer.parent is None


def _tap(
    handle: Tensor,
    after: bool,
    tensors: list[Tensor],
    keys: list[str],
    input_count: int,
    saves_inputs: bool,
) -> None:
    # What this trace has reported so far, as tensor -> (ticket, place, version).
    tracer = get_proxy_mode()
    reported = vars(tracer).setdefault("_tensortap", WeakIdKeyDictionary()) if tracer else {}
    readable = [i for i, tensor in enumerate(tensors) if _is_plain(local_part(tensor))]
    distinct = list({id(tensors[i]): tensors[i] for i in readable}.values())
    place_of = {id(tensor): place for place, tensor in enumerate(distinct)}
    outputs = {id(tensor) for tensor in tensors[input_count:]}

    facts: list[int] = []
    tickets: list[Tensor] = []
    for tensor in distinct:
        earlier = reported.get(tensor)
        wanted = earlier is None or saves_inputs or id(tensor) in outputs
        # Untraced, as by the eager backend, a hook on a leaf would stay there for ever.
        can_follow = tensor.requires_grad and (tracer is not None or not tensor.is_leaf)
        facts.append(int(wanted and can_follow and torch.is_grad_enabled()))
        if earlier is None:
            facts += [-1, 0, 0]
        else:
            facts += [len(tickets), earlier[1], _version(tensor) - earlier[2]]
            tickets.append(earlier[0])

    parts = [local_part(tensor) for tensor in distinct]
    node_count = len(tracer.tracer.graph.nodes) if tracer else 0
    ticket = torch.ops.tensortap.report(
        handle,
        after,
        torch.is_grad_enabled(),
        parts,
        facts,
        tickets,
        [keys[i] for i in readable],
        [place_of[id(tensors[i])] for i in readable],
        sum(i < input_count for i in readable),
    )
    if tracer:
        _never_repeat(tracer.tracer.graph, node_count)
    for place, tensor in enumerate(distinct):
        reported[tensor] = ticket, place, _version(tensor)
        if facts[4 * place]:
            _follow_gradient(tensor, ticket, place)


def _never_repeat(graph: torch.fx.Graph, first: int) -> None:
    """A checkpoint would have the backward graph run these nodes again."""
    for node in itertools.islice(reversed(graph.nodes), len(graph.nodes) - first):
        node.meta.pop("recompute", None)
        if isinstance(node.meta.get("val"), Tensor):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _follow_gradient(tensor: Any, ticket: Tensor, place: int) -> None:
    def send(gradient: Tensor | None) -> None:
        if gradient is not None and _is_plain(local := local_part(gradient)):
            torch.ops.tensortap.report_gradient(ticket, place, local)

    base = tensor._base
    if base is None or base.is_leaf or not _is_reshaped(tensor, base):
        tensor.register_hook(send)
        return
    # An in-place op on a view cuts its node out of the graph, and only the base's is left.
    twin, version = tensor.detach(), tensor._version
    tensor.register_hook(lambda gradient: send(gradient) if twin._version == version else None)
    base.register_hook(
        lambda gradient: send(gradient.reshape(twin.shape)) if twin._version != version else None
    )


def _is_reshaped(view: Tensor, base: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    same_size = statically_known_true(view.numel() == base.numel())
    return same_size and view.dtype == base.dtype and view.is_contiguous() and base.is_contiguous()


def _is_plain(tensor: Tensor) -> bool:
    """Other subclasses have no rule for our ops."""
    return not hasattr(tensor, "__tensor_flatten__")


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _fake_report(handle: Tensor, *_: Any) -> Tensor:
    # Inductor calls this as it compiles the graph. It would otherwise record a small CUDA graph
    # between each two reports, which is slower than none and takes memory.
    if inductor := sys.modules.get("torch._inductor.virtualized"):
        graph = inductor.V.graph
        if hasattr(graph, "disable_cudagraphs_reason"):
            graph.disable_cudagraphs_reason = "tensortap records this step's layers"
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
    _library._register_effectful_op(f"tensortap::{_name}", EffectType.ORDERED)
