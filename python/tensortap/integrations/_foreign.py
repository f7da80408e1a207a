"""The base of the hooks for frameworks other than torch. It hands their arrays over as tensors."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tensortap._errors import ArgumentError
from tensortap._record import tensors
from tensortap._record.hook import Hook
from tensortap._record.options import parse_options, skips_updates
from tensortap._record.sources import Frontend, LayerSpec, ModelSource, Reporter, StateTensor

Reporters = tuple[Reporter, Reporter]


@dataclasses.dataclass(eq=False)
class ForeignModel:
    """The layers of one model, each with its path. The root comes first."""

    layers: Sequence[tuple[str, Any]]
    is_training: bool = True
    reporters: Sequence[Reporters] = ()


class ForeignHook(Hook):
    """A subclass says how an array becomes a tensor, and which variables a layer has."""

    def __init__(self, *args: Any, **options: Any) -> None:
        for name in parse_options(options).get("include_collections") or ():
            if name in ("optimizer_state", "updates"):
                raise ArgumentError(f"{name!r} needs a torch optimizer. Leave that collection out.")
        if options.get("snapshot") or skips_updates(options):
            raise ArgumentError('snapshot and "skip" need a torch model. Leave them out.')
        super().__init__(*args, **options)
        self._models: dict[int, ForeignModel] = {}
        # For the id of each variable, the first layer that has it and its key there.
        self._places: dict[int, tuple[Reporter, str]] = {}

    @staticmethod
    def _convert(array: Any) -> torch.Tensor | None:
        """Convert an array, without a copy if possible. Return None for anything else."""
        raise NotImplementedError

    def _variables_of(self, layer: Any) -> Iterable[tuple[str, Any, bool]]:
        """List the layer's own variables as (key, variable, whether it is not trained)."""
        raise NotImplementedError

    def _value_of(self, variable: Any) -> torch.Tensor | None:
        """Return None while the variable has no value."""
        raise NotImplementedError

    def _activation_of(self, layer: Any) -> tuple[str, bool]:
        """Name the function with which a layer ends, and say whether its channels come last."""
        raise NotImplementedError

    def observe(self, name: str, value: object) -> None:
        super().observe(name, self._converted(value))

    def save_tensor(
        self, name: str, value: object, collections: str | Iterable[str] = "default"
    ) -> None:
        super().save_tensor(name, self._converted(value), collections)

    def save_scalar(self, name: str, value: object) -> None:
        super().save_scalar(name, self._converted(value))

    def register_module(self, module: Any, name: str | None = None) -> None:
        raise ArgumentError("this hook has its model. For torch modules, use tensortap.attach.")

    def _frontend(self) -> Frontend:
        convert = type(self)._converted
        return dataclasses.replace(
            super()._frontend(),
            flatten=lambda key, value: tensors.flatten(key, convert(value)),
            has_torch_tensors=False,
        )

    @classmethod
    def _converted(cls, value: object) -> object:
        if isinstance(value, Mapping):
            return {key: cls._converted(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [cls._converted(item) for item in value]
        tensor = cls._convert(value)
        return value if tensor is None else tensor

    def _add_model(
        self,
        model: ForeignModel,
        name: str = "",
        *,
        is_loss: Callable[[Any], bool] = lambda _: False,
        may_end_steps: bool = True,
    ) -> None:
        """Register the model and set its reporters. A layer that is added again keeps its name."""
        # No layer is expected to be called. An LSTM runs its cell without a call, for example.
        specs = []
        for path, layer in model.layers:
            function, is_last = self._activation_of(layer)
            specs.append(
                LayerSpec(
                    path,
                    type(layer).__name__,
                    id(layer),
                    is_loss(layer),
                    expects_calls=False,
                    activation=function if function in ("relu", "tanh", "sigmoid") else "",
                    has_channels_last=is_last,
                )
            )
        root, weak_self = id(model.layers[0][1]), weakref.ref(self)
        self._models[root] = model
        source = ModelSource(
            read_state=lambda: (
                hook._read_state(hook._models[root]) if (hook := weak_self()) else []
            ),
            is_training=lambda: not (hook := weak_self()) or hook._models[root].is_training,
            may_end_steps=may_end_steps,
        )
        model.reporters = self._recorder.register_model(name, specs, source)
        self._read_state(model)

    def _read_state(self, model: ForeignModel) -> list[StateTensor]:
        """Nothing keeps the result, since TensorFlow copies a variable whose memory is held."""
        state = []
        values: dict[int, torch.Tensor] = {}  # A shared variable must give the same tensor.
        for index, (_path, layer) in enumerate(model.layers):
            for key, variable, is_buffer in self._variables_of(layer):
                if id(variable) not in values:
                    value = self._value_of(variable)
                    # The recorder takes an empty tensor for a parameter that is not yet built.
                    values[id(variable)] = torch.empty(0) if value is None else value
                    if model.reporters and not is_buffer:
                        self._places.setdefault(id(variable), (model.reporters[index][0], key))
                state.append(StateTensor(index, is_buffer, key, values[id(variable)]))
        return state

    def _report_gradients(self, pairs: Iterable[tuple[object, Any]]) -> None:
        """Each pair is a variable and its gradient. They are read only if the step needs them."""
        if self._recorder.is_idle():
            return
        for variable, gradient in pairs:
            place = self._places.get(id(variable))
            if place is not None and (tensor := self._convert(gradient)) is not None:
                self._recorder.on_gradient(*place, tensor)
        self._deliver()
