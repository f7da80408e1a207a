"""Follows NaN and Inf from op to op, to learn which op made those that a tensor holds."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
import traceback
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tensortap._errors import ArgumentError
from tensortap._record import torch_internals
from tensortap._replay.model import ModelCopy

_TORCH = os.path.dirname(torch.__file__) + os.sep
_TENSORTAP = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PASSES = os.path.join(os.path.dirname(__file__), "passes.py")
_MODULE_CALL = os.path.join(_TORCH, "nn", "modules", "module.py")
_UNINITIALIZED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
# Autograd runs these for itself, between making a node and running that node's op.
_BOOKKEEPING = ("clone", "detach")


@dataclass(frozen=True)
class Range:
    """What a tensor held. `low` and `high` are those of its finite elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    low: float
    high: float
    nans: int = 0
    positive_infs: int = 0
    negative_infs: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> Range:
        values = tensor.detach()
        values = values.coalesce().values() if values.is_sparse else values
        values = values.abs() if values.is_complex() else values
        values = values.float() if values.element_size() == 1 else values
        low, high = map(float, values.aminmax()) if values.numel() else (0.0, 0.0)
        if math.isfinite(low) and math.isfinite(high):
            return cls(tensor.dtype, tuple(tensor.shape), low, high)
        finite = values[values.isfinite()]
        low, high = map(float, finite.aminmax()) if finite.numel() else (math.nan, math.nan)
        counts = (
            int(flags.sum()) for flags in (values.isnan(), values.isposinf(), values.isneginf())
        )
        return cls(tensor.dtype, tuple(tensor.shape), low, high, *counts)

    @property
    def severity(self) -> int:
        """0 if all is finite, 1 for -Inf alone, which masks hold, 2 for +Inf and 3 for NaN."""
        return 3 if self.nans else 2 if self.positive_infs else 1 if self.negative_infs else 0

    def bad_values(self) -> str:
        counts = {"NaN": self.nans, "+Inf": self.positive_infs, "-Inf": self.negative_infs}
        return " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)

    def __str__(self) -> str:
        kind = f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"
        span = "" if math.isnan(self.low) else f" from {self.low:.4g} to {self.high:.4g}"
        return kind + span + (f" with {self.bad_values()}" if self.severity else "")


@dataclass(frozen=True)
class Site:
    """One op of the forward pass."""

    op: str
    layer: str | None
    file: str | None
    line: int | None
    inputs: tuple[Range, ...]
    is_custom: bool = False
    """Whether it is a part of a custom autograd function."""


@dataclass(frozen=True)
class Origin:
    """Where some NaN or Inf values came from."""

    order: int
    phase: str
    made: Range
    site: Site | None = None
    name: str = ""
    """What holds them if no op has made them, such as "input 0"."""
    is_mask: bool = False
    """They are Inf values that somebody wrote on purpose."""
    is_doubtful: bool = False
    """They may do no harm, or be a result of the step, so any other cause comes first."""
    mask: Origin | None = None
    """For a softmax of nothing but -Inf, where those came from."""


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.layout in (torch.strided, torch.sparse_coo) and not (
            value.is_nested or value.is_meta or value.is_quantized
        ):
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _memory_of(tensor: Tensor) -> object:
    """Views share this, and so need no tracing."""
    return tensor if tensor.is_sparse else tensor.untyped_storage()


def _calling_line() -> tuple[str | None, int | None]:
    """The innermost line of the model's own code, or of a layer of torch if it has no such code."""
    frames = (
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())
    )
    within_model = itertools.takewhile(lambda place: place[0] != _PASSES, frames)
    in_torch: tuple[str | None, int | None] = None, None
    for file, line in within_model:
        if not file.startswith((_TORCH, _TENSORTAP)):
            return file, line
        is_of_layer = file.startswith(os.path.dirname(_MODULE_CALL)) and file != _MODULE_CALL
        if in_torch[0] is None and is_of_layer:
            in_torch = file, line
    return in_torch


class Tracer(torch_internals.DispatchMode):
    """A model may make NaN and Inf that it never uses, so each is followed to wherever it goes."""

    def __init__(self, model: ModelCopy, blamed_input: str | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.half_dtypes: set[torch.dtype] = set()
        self._layers, self._originals = model.layers, model.originals
        self._blamed_input = blamed_input
        self._running: list[str] = []
        self._origins: MutableMapping[object, Origin] = WeakIdKeyDictionary()
        self._order = itertools.count()
        self._latest_node = torch_internals.latest_node_number()
        self._sites: dict[int, Site] = {}

    @contextlib.contextmanager
    def following_layers(self) -> Iterator[None]:
        def leave(*_: object) -> None:
            self._running.pop()

        with contextlib.ExitStack() as hooks:
            for module in self._layers:
                hooks.enter_context(
                    module.register_forward_pre_hook(
                        lambda called, _: self._running.append(self._layers[called]), prepend=True
                    )
                )
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def note(self, tensor: Tensor, phase: str, name: str) -> None:
        """Tell the tracer of a tensor that no op of the model has made."""
        for one in _tensors_in(tensor):
            if (held := Range.of(one)).severity == 0:
                continue
            is_blamed = name == self._blamed_input
            is_mask = (
                phase != "loss" and held.severity == 1 and not (one.requires_grad or is_blamed)
            )
            # Some targets mark what is missing with NaN, and a step may spoil a buffer.
            is_doubtful = phase != "loss" and not (isinstance(one, nn.Parameter) or is_blamed)
            origin = Origin(next(self._order), phase, held, None, name, is_mask, is_doubtful)
            self._origins[_memory_of(one)] = origin

    def origin_of(self, tensor: Tensor) -> Origin | None:
        return next((self._origins.get(_memory_of(one)) for one in _tensors_in(tensor)), None)

    def run_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__.strip("_") if hasattr(op, "overloadpacket") else op.name()
        # A checkpoint repeats forward ops within the backward pass, with gradients enabled.
        is_forward = torch.is_grad_enabled() or not torch_internals.is_within_backward()
        inputs = list(_tensors_in([args, list(kwargs.values())]))
        for original in filter(None, map(self._originals.get, map(id, inputs))):
            raise ArgumentError(
                f"the model's code reaches {original} through a global variable or another object,"
                " so a replay would change your model. Make it use the module's own attributes."
            )
        if not hasattr(op, "overloadpacket") or op.is_view or name == "local_scalar_dense":
            return op(*args, **kwargs)
        ranges = tuple(map(Range.of, inputs))  # The op may overwrite its inputs.
        site = self._note_site(name, ranges) if is_forward else None
        result = op(*args, **kwargs)
        if name in _UNINITIALIZED:
            return result.zero_()

        written = torch_internals.written_arguments(op, args, kwargs)
        for output in _tensors_in([result, written]):
            if output.dtype in (torch.float16, torch.bfloat16):
                self.half_dtypes.add(output.dtype)
            if (made := Range.of(output)).severity == 0:
                continue
            phase = "forward" if is_forward else "backward"
            own = Origin(next(self._order), phase, made, site or self._site_of_node(name, ranges))
            numbers = [one for one in (*args, *kwargs.values()) if isinstance(one, float)]
            origin = self._blame(own, list(zip(inputs, ranges, strict=True)), numbers)
            self._origins[_memory_of(output)] = origin
        return result

    def _blame(
        self, own: Origin, inputs: list[tuple[Tensor, Range]], numbers: list[float]
    ) -> Origin:
        """Return the origin of an op's bad output: that of one of its inputs, or else its own."""
        bad = [(held, self.origin_of(one)) for one, held in inputs if held.severity]
        causes = [(held, origin) for held, origin in bad if origin is not None]
        causes.sort(
            key=lambda cause: (
                cause[1].is_mask,
                cause[1].is_doubtful,
                -cause[0].severity,
                cause[1].order,
            )
        )
        inherited = causes[0][1] if causes else None
        if own.made.nans:
            is_softmax = own.site is not None and any(
                word in own.site.op for word in ("softmax", "attention")
            )
            if is_softmax and own.phase == "forward" and all(held.severity == 1 for held, _ in bad):
                # The logarithm of 0 is a way to write a mask. Any other op has overflowed.
                made_by = inherited.site if inherited and not inherited.is_mask else None
                if made_by is None or made_by.op == "log":
                    return replace(own, mask=inherited)
            return own if inherited is None or inherited.is_mask else inherited
        # A matmul that adds a mask can overflow too, and only that makes a +Inf.
        is_sum = own.site is not None and any(word in own.site.op for word in ("add", "attention"))
        if inherited is not None and not (inherited.is_mask and is_sum and own.made.positive_infs):
            return inherited
        # Two masks that hold a dtype's lowest number add up to -Inf.
        adds_masks = own.made.severity == 1 and any(
            held.dtype.is_floating_point and held.low == torch.finfo(held.dtype).min
            for _, held in inputs
        )
        is_written = any(map(math.isinf, numbers)) or len(bad) > len(causes)
        return replace(own, is_mask=adds_masks or is_written)

    def _note_site(self, name: str, ranges: tuple[Range, ...]) -> Site:
        # A checkpoint may repeat a function without the module that had called it.
        layer = self._running[-1] if self._running else self._site_of_node(name, ranges).layer
        site = Site(name, layer, *_calling_line(), ranges, is_custom=not torch.is_grad_enabled())
        number = torch_internals.latest_node_number()
        if number != self._latest_node:
            self._latest_node = number
            self._sites[number] = site
        elif number in self._sites and self._sites[number].op in _BOOKKEEPING:
            self._sites[number] = site
        return site

    def _site_of_node(self, name: str, ranges: tuple[Range, ...]) -> Site:
        """Return the forward op whose gradient is being computed."""
        number, node = torch_internals.running_node() or (-1, name)
        # An in-place op on a view makes more nodes, just after its own.
        site = next(filter(None, (self._sites.get(number - back) for back in range(4))), None)
        if site is None:
            return Site(name, None, None, None, ranges)
        return replace(site, op=node.removesuffix("Backward")) if site.is_custom else site
