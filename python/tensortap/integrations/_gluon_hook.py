"""The hook that tensortap.integrations.mxnet makes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import mxnet as mx
import torch
from torch.utils.dlpack import from_dlpack

from tensortap import _arguments as check
from tensortap._errors import ArgumentError, warn
from tensortap._modes import ModeLike
from tensortap._record.patches import Patches
from tensortap.integrations._foreign import ForeignHook, ForeignModel, Reporters

_HYBRIDIZED = (
    "the layers within a hybridized block are not called, so their values are not recorded. Its "
    "own values, weights and gradients are. For the layers, leave out hybridize()."
)


def _walk(block: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, block
    for name, child in block._children.items():
        yield from _walk(child, f"{path}.{name}" if path else name)


def _own_parameters(block: Any) -> dict[str, Any]:
    """Each is keyed by its attribute, or if it has none, by its name without the block's prefix."""
    held = dict(block._reg_params)
    elsewhere = {id(one) for _, inner in _walk(block) for one in inner._reg_params.values()}
    if not block._children:
        for name, parameter in block.params.items():
            if id(parameter) not in elsewhere:
                held[name.removeprefix(block.params.prefix)] = parameter
    return held


def _is_traced(value: object) -> bool:
    """Whether Gluon is calling a block with symbols, to find shapes or to hybridize it."""
    if isinstance(value, list | tuple):
        return any(map(_is_traced, value))
    return isinstance(value, mx.sym.Symbol)


class GluonHook(ForeignHook):
    """The mode follows `autograd.is_training()` at the first root's calls."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._patches = Patches()
        self._handles: list[Any] = []
        self._parameters: dict[int, dict[str, Any]] = {}  # Those of each hooked block, by its id.
        self._has_trainer = self._awaits_gradients = self._told_of_graph = False

    @staticmethod
    def _convert(array: Any) -> torch.Tensor | None:
        if not isinstance(array, mx.nd.NDArray):
            return None
        if array.stype != "default":
            array = array.tostype("default")
        if array.size and (array.ctx.device_type != "gpu" or torch.cuda.is_available()):
            # An array in one of oneDNN's blocked layouts cannot be shared.
            with contextlib.suppress(mx.MXNetError):
                return from_dlpack(array.to_dlpack_for_read())
        return torch.from_numpy(array.asnumpy())

    def _activation_of(self, layer: Any) -> tuple[str, bool]:
        """A Dense or a convolution holds its activation as such a block too."""
        return layer._act_type if isinstance(layer, mx.gluon.nn.Activation) else "", False

    def register_module(self, module: Any, name: str | None = None) -> None:
        """Record a Gluon block and all blocks within it."""
        self._register(module, check.optional_text("name", name) or "", is_loss=False)

    def register_loss(self, module: Any) -> None:
        """Record the outputs of a Gluon block as losses."""
        self._register(module, "", is_loss=True)

    def register_optimizer(self, optimizer: Any, scaler: object = None) -> None:
        """Let a TRAIN step last until this Gluon Trainer has updated."""
        if not isinstance(optimizer, mx.gluon.Trainer):
            check.refuse("optimizer", "an mxnet.gluon.Trainer", optimizer)
        if scaler is not None:
            raise ArgumentError("a Gluon Trainer has no scaler of torch's. Leave it out.")
        number = self._recorder.register_optimizer(None, None, None)
        self._has_trainer = True
        plain = optimizer._update  # `step` and `update` both call it, after any all-reduce.

        def update(*args: Any, **kwargs: Any) -> None:
            self._report_gradients(self._gradients_of(optimizer._params))
            plain(*args, **kwargs)
            self._recorder.on_optimizer(number, True, False)
            self._deliver()

        self._patches.replace(optimizer, "_update", update)

    def set_mode(self, mode: ModeLike) -> None:
        self._report_late_gradients()
        super().set_mode(mode)

    def step(self) -> None:
        self._report_late_gradients()
        super().step()

    def close(self) -> None:
        self._patches.undo()
        while self._handles:
            self._handles.pop().detach()
        try:
            self._report_late_gradients()
        finally:
            super().close()

    def _register(self, root: Any, name: str, is_loss: bool) -> None:
        if not isinstance(root, mx.gluon.Block):
            check.refuse("module", "an mxnet.gluon.Block", root)
        model = ForeignModel(list(_walk(root)))
        new = {id(block) for _, block in model.layers} - self._parameters.keys()
        self._parameters |= {id(block): _own_parameters(block) for _, block in model.layers}

        def gives_loss(block: Any) -> bool:
            return (is_loss and block is root) or isinstance(block, mx.gluon.loss.Loss)

        self._add_model(model, name, is_loss=gives_loss)
        for (path, block), reporters in zip(model.layers, model.reporters, strict=True):
            if id(block) in new:
                new.remove(id(block))
                self._add_hooks(block, reporters, is_model=not path and not gives_loss(block))

    def _variables_of(self, layer: Any) -> Iterator[tuple[str, Any, bool]]:
        own = self._parameters[id(layer)]
        for is_buffer in (False, True):
            yield from (
                (key, one, is_buffer)
                for key, one in own.items()
                if one._differentiable != is_buffer
            )

    def _value_of(self, variable: Any) -> torch.Tensor | None:
        # It has no data until a deferred initialization has run.
        return self._convert(variable._data[0]) if variable._data else None

    def _add_hooks(self, block: Any, reporters: Reporters, *, is_model: bool) -> None:
        before, after = reporters

        def before_call(block: Any, args: Any) -> None:
            if _is_traced(args):
                return
            if getattr(block, "_active", False) and block._children and not self._told_of_graph:
                self._told_of_graph = True
                warn(_HYBRIDIZED)
            if is_model:
                self._report_late_gradients()
                self._models[id(block)].is_training = mx.autograd.is_training()
            before(args, None)
            self._awaits_gradients |= mx.autograd.is_recording() and not self._has_trainer

        def after_call(block: Any, args: Any, output: Any) -> None:
            if not _is_traced(args):
                after(None, None, output)

        self._handles += [
            block.register_forward_pre_hook(before_call),
            block.register_forward_hook(after_call),
        ]

    def _report_late_gradients(self) -> None:
        """MXNet has no hook for backward, so without a trainer we read them as the step ends."""
        if self._awaits_gradients:
            self._awaits_gradients = False
            distinct = {id(one): one for own in self._parameters.values() for one in own.values()}
            self._report_gradients(self._gradients_of(list(distinct.values())))

    @staticmethod
    def _gradients_of(parameters: list[Any]) -> Iterator[tuple[object, Any]]:
        # They are listed from the last layer on, as a backward pass makes them.
        return ((one, one._grad[0]) for one in reversed(parameters) if one._grad)
