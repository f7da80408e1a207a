"""The hook that tensortap.integrations.mxnet makes."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import mxnet as mx
import torch
from torch.utils.dlpack import from_dlpack

from tensortap import _arguments as check
from tensortap._errors import ArgumentError, warn
from tensortap._modes import ModeLike
from tensortap.integrations._foreign import ForeignHook, Layer, Patches, Reporters

_HYBRIDIZED = (
    "the layers within a hybridized block are not called, so their values are not recorded. Its "
    "own values, weights and gradients are. For the layers, leave out hybridize()."
)


def _walk(block: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, block
    for name, child in block._children.items():
        yield from _walk(child, f"{path}.{name}" if path else name)


def _own_parameters(block: Any) -> dict[str, Any]:
    """By attribute, or if none holds it, by its name without the block's prefix."""
    held = dict(block._reg_params)
    elsewhere = {id(one) for _, inner in _walk(block) for one in inner._reg_params.values()}
    if not block._children:
        for name, parameter in block.params.items():
            if id(parameter) not in elsewhere:
                held[name.removeprefix(block.params.prefix)] = parameter
    return held


def _is_traced(value: object) -> bool:
    """Gluon also calls blocks with symbols, to find shapes and to hybridize."""
    if isinstance(value, list | tuple):
        return any(map(_is_traced, value))
    return isinstance(value, mx.sym.Symbol)


class _Trainer:
    """Looks like a torch optimizer with no parameters. The recorder needs only its steps."""

    def __init__(self) -> None:
        self.state: dict[object, object] = {}
        self.param_groups: list[object] = []


class GluonHook(ForeignHook):
    """The mode follows `autograd.is_training()` at the first root's calls."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._patches = Patches()
        self._handles: list[Any] = []
        self._tapped: dict[int, Any] = {}
        self._parameters: dict[int, Any] = {}
        self._trainers: list[_Trainer] = []
        self._awaits_gradients = self._told_of_graph = False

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
        trainer: Any = _Trainer()
        number = self._recorder.register_optimizer(weakref.ref(trainer), None)
        self._trainers.append(trainer)
        plain = optimizer._update  # `step` and `update` both call it, after any all-reduce.

        def update(*args: Any, **kwargs: Any) -> None:
            self._give_gradients(self._gradients_of(optimizer._params))
            plain(*args, **kwargs)
            self._recorder.on_optimizer(number, True)
            self._deliver()

        self._patches.replace(optimizer, "_update", update)

    def set_mode(self, mode: ModeLike) -> None:
        self._take_late_gradients()
        super().set_mode(mode)

    def step(self) -> None:
        self._take_late_gradients()
        super().step()

    def close(self) -> None:
        self._patches.undo()
        while self._handles:
            self._handles.pop().detach()
        try:
            self._take_late_gradients()
        finally:
            super().close()

    def _register(self, root: Any, name: str, is_loss: bool) -> None:
        if not isinstance(root, mx.gluon.Block):
            check.refuse("module", "an mxnet.gluon.Block", root)
        found = list(_walk(root))
        layers = [self._layer(path, block, is_loss and block is root) for path, block in found]
        for layer, reporters in zip(layers, self._add_layers(layers, name), strict=True):
            if id(layer.source) not in self._tapped:
                self._tapped[id(layer.source)] = layer.source
                self._tap(layer, reporters)

    def _layer(self, path: str, block: Any, is_loss: bool) -> Layer:
        own = _own_parameters(block)
        self._parameters |= {id(parameter): parameter for parameter in own.values()}

        def tensors(learned: bool) -> dict[str, torch.Tensor]:
            chosen = {key: one for key, one in own.items() if one._differentiable == learned}
            return {key: self._tensor_of(one) for key, one in chosen.items()}

        return Layer(
            path,
            type(block).__name__,
            source=block,
            parameters=functools.partial(tensors, True),
            buffers=functools.partial(tensors, False),
            is_loss=is_loss or isinstance(block, mx.gluon.loss.Loss),
            expects_calls=False,  # It may be hybridized later.
        )

    def _tensor_of(self, parameter: Any) -> torch.Tensor:
        # Its value is None until a deferred initialization has run.
        return self._lend(parameter, lambda: parameter._data and self._convert(parameter._data[0]))

    def _tap(self, layer: Layer, reporters: Reporters) -> None:
        before, after = reporters
        is_root = not layer.path

        def before_call(block: Any, args: Any) -> None:
            if _is_traced(args):
                return
            if getattr(block, "_active", False) and block._children and not self._told_of_graph:
                self._told_of_graph = True
                warn(_HYBRIDIZED)
            if is_root and not layer.is_loss:
                self._take_late_gradients()
                self._set_training(block, mx.autograd.is_training())
            before(args, None)
            self._release()
            self._awaits_gradients |= mx.autograd.is_recording() and not self._trainers

        def after_call(block: Any, args: Any, output: Any) -> None:
            if not _is_traced(args):
                after(None, None, output)
                self._release()

        block: Any = layer.source
        self._handles += [
            block.register_forward_pre_hook(before_call),
            block.register_forward_hook(after_call),
        ]

    def _set_training(self, block: Any, training: bool) -> None:
        for layer in self._layers:
            if layer.source is block:
                layer.training = training

    def _take_late_gradients(self) -> None:
        """MXNet tells of no backward pass, so without a trainer they are read as the step ends."""
        if self._awaits_gradients:
            self._awaits_gradients = False
            self._give_gradients(self._gradients_of(list(self._parameters.values())))

    @staticmethod
    def _gradients_of(parameters: list[Any]) -> Iterator[tuple[object, Any]]:
        # From the last layer's, as a backward pass makes them.
        return ((one, one._grad[0]) for one in reversed(parameters) if one._grad)
