"""Hands the arrays of a framework other than torch to the recorder, as torch tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tensortap._errors import ArgumentError
from tensortap._record import torch_api as _glue
from tensortap._record.hook import Hook
from tensortap._record.options import parse_options

Reporters = tuple[Callable[..., None], Callable[..., None]]


class Weight:
    """One tensor that stands for a variable for good, since the recorder knows it by identity.

    It shares the variable's memory only while the recorder looks: TensorFlow would copy a variable
    whose memory is held, at each update.
    """

    def __init__(self, read: Callable[[], torch.Tensor | None]) -> None:
        self._read = read
        self.tensor = torch.empty(0)

    def lend(self) -> torch.Tensor:
        """Empty while the variable has no value, which is how the recorder knows a lazy one."""
        if (value := self._read()) is not None:
            self.tensor.data = value
        return self.tensor

    def release(self) -> None:
        if self.tensor.numel():
            self.tensor.data = torch.empty(0)


@dataclass(eq=False)
class Layer:
    """Looks like a torch module to the recorder, which reads weights only if a step needs them."""

    path: str
    class_name: str
    source: object
    parameters: Callable[[], Mapping[str, torch.Tensor]] = dict
    buffers: Callable[[], Mapping[str, torch.Tensor]] = dict
    is_loss: bool = False
    expects_calls: bool = True
    training: bool = True

    @property
    def _parameters(self) -> Mapping[str, torch.Tensor]:
        return self.parameters()

    @property
    def _buffers(self) -> Mapping[str, torch.Tensor]:
        return self.buffers()


class ForeignHook(Hook):
    """A subclass says how an array becomes a tensor."""

    def __init__(self, *args: Any, **options: Any) -> None:
        for name in parse_options(options).include_collections or ():
            if name in ("optimizer_state", "updates"):
                raise ArgumentError(f"{name!r} needs a torch optimizer. Leave that collection out.")
        super().__init__(*args, **options)
        self._layers: list[Layer] = []
        self._weights: dict[int, Weight] = {}
        self._lent: set[Weight] = set()

    @staticmethod
    def _convert(array: Any) -> torch.Tensor | None:
        """With no copy where the framework allows. None for what is no array of numbers."""
        raise NotImplementedError

    def save_tensor(
        self, name: str, value: object, collections: str | Iterable[str] = "default"
    ) -> None:
        super().save_tensor(name, self._converted(value), collections)

    def save_scalar(self, name: str, value: object) -> None:
        super().save_scalar(name, self._converted(value))

    def register_module(self, module: Any, name: str | None = None) -> None:
        raise ArgumentError("this hook has its model. For torch modules, use tensortap.attach.")

    @classmethod
    def _flattener(cls) -> Callable[[object, object], list[tuple[str, torch.Tensor]]]:
        return lambda key, value: _glue.flatten(key, cls._converted(value))

    @classmethod
    def _converted(cls, value: object) -> object:
        if isinstance(value, Mapping):
            return {key: cls._converted(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [cls._converted(item) for item in value]
        tensor = cls._convert(value)
        return value if tensor is None else tensor

    def _add_layers(self, layers: Sequence[Layer], name: str = "") -> list[Reporters]:
        """The first is the root. Layers that are added again keep their names and counts."""
        specs = [
            (one.path, one.class_name, id(one.source), one.is_loss, one.expects_calls)
            for one in layers
        ]
        reporters = self._recorder.register_model(name, specs, [*map(weakref.ref, layers)])
        sources = {id(layer.source) for layer in layers}
        self._layers = [*(old for old in self._layers if id(old.source) not in sources), *layers]
        self._release()
        return reporters

    def _lend(self, variable: object, read: Callable[[], torch.Tensor | None]) -> torch.Tensor:
        if id(variable) not in self._weights:
            self._weights[id(variable)] = Weight(read)
        self._lent.add(self._weights[id(variable)])
        return self._weights[id(variable)].lend()

    def _release(self) -> None:
        while self._lent:
            self._lent.pop().release()

    def _give_gradients(self, pairs: Iterable[tuple[object, Any]]) -> None:
        """`pairs`, of a variable and its gradient, is read only if the step needs it."""
        if self._recorder.is_idle():
            return
        for variable, gradient in pairs:
            weight = self._weights.get(id(variable))
            if weight is not None and (tensor := self._convert(gradient)) is not None:
                self._recorder.on_gradient(weight.tensor, tensor)
        self._deliver()

    def _deliver(self) -> None:
        self._release()
        super()._deliver()


class Patches:
    """Methods that are replaced on single objects, until `undo`."""

    def __init__(self) -> None:
        self._replaced: list[tuple[object, str, object]] = []

    def replace(self, target: object, name: str, method: Callable[..., Any]) -> None:
        # Past `__setattr__`, with which the frameworks track what a layer holds.
        self._replaced.append((target, name, vars(target).get(name)))
        vars(target)[name] = method

    def undo(self) -> None:
        while self._replaced:
            target, name, own = self._replaced.pop()
            if own is None:
                vars(target).pop(name, None)
            else:
                vars(target)[name] = own
