"""The hook behind the Keras callback: a model's layers, weights, gradients and losses."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from tensortap._record import torch_api as _glue
from tensortap.integrations._foreign import ForeignHook, Layer, Patches, Reporters

ON_TORCH = keras.backend.backend() == "torch"
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf


def runs_eagerly(model: Any) -> bool:
    if ON_TORCH:
        return not model.jit_compile
    return bool(model.run_eagerly or tf.config.functions_run_eagerly())


def _has_values() -> bool:
    """Keras also calls layers to find their shapes, and to trace them."""
    return not in_symbolic_scope() and (ON_TORCH or tf.executing_eagerly())


def _walk(layer: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    for child in layer._flatten_layers(include_self=False, recursive=False):
        if id(child) not in seen and not isinstance(child, keras.layers.InputLayer):
            seen.add(id(child))
            yield path + child.name, child
            yield from _walk(child, f"{path}{child.name}.", seen)


def _optimizers(model: Any) -> list[Any]:
    """Also those that a custom `train_step` keeps as attributes of its own."""
    held = [one for one in vars(model).values() if isinstance(one, keras.optimizers.Optimizer)]
    return list({id(one): one for one in held}.values())


class KerasHook(ForeignHook):
    _scheme = "keras"

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # The first root, whose calls end steps. A batch may call the model twice, or not at all.
        clock = Layer("", "(batch)", source=self, expects_calls=False)
        ((self._open_step, self._end_call),) = self._add_layers([clock])
        self._patches = Patches()
        self._is_tapped = self._in_batch = self._uses_autograd = False
        self._depth = 0
        self.saw_loss = False

    @staticmethod
    def _convert(array: Any) -> torch.Tensor | None:
        if isinstance(array, keras.Variable):
            array = array.value
        if isinstance(array, torch.Tensor):
            return array
        if ON_TORCH or not isinstance(array, tf.Tensor | tf.Variable | tf.IndexedSlices):
            return None
        if not (array.dtype.is_numeric or array.dtype.is_bool) or not tf.executing_eagerly():
            return None
        return _glue.as_tensor("a Keras tensor", tf.convert_to_tensor(array))

    def begin_batch(self, model: Any) -> None:
        if not self._is_tapped:
            self._tap(model)
        self._in_batch, self.saw_loss = True, False
        self._open_step((), None)
        self._end_call(None, None, None)
        self._deliver()

    def end_batch(self) -> None:
        self._in_batch = False
        self._deliver()

    def untap(self) -> None:
        self._patches.undo()
        self._is_tapped = self._in_batch = False

    def close(self) -> None:
        self.untap()
        super().close()

    def _deliver(self) -> None:
        # Keras would replace an exception that leaves a layer, and so lose the finding.
        if self._depth == 0:
            super()._deliver()

    def _tap(self, model: Any, is_built: bool = False) -> None:
        self._patches.undo()
        eager, optimizers = runs_eagerly(model), _optimizers(model)
        # Only the inner optimizer of a loss scale sees the true gradients.
        inner = [getattr(one, "inner_optimizer", one) for one in optimizers]
        self._uses_autograd = ON_TORCH and inner == optimizers
        if not (is_built or model.built):
            if eager:
                self._tap_once_built(model)
            return
        self._is_tapped = True
        found = [("", model), *_walk(model, "", {id(model)})]
        uses = Counter(layer.name for _, layer in found[1:])
        layers = [
            self._layer(layer.name if path and uses[layer.name] == 1 else path, layer)
            for path, layer in found
        ]
        reporters = self._add_layers(layers)
        if not eager:
            return
        for (_, layer), pair in zip(found, reporters, strict=True):
            self._patches.replace(layer, "call", self._reporting(layer.call, pair))
        self._patches.replace(model, "compute_loss", self._saving_loss(model.compute_loss))
        for optimizer in [] if self._uses_autograd else inner:
            self._patches.replace(optimizer, "apply", self._giving_gradients(optimizer))

    def _tap_once_built(self, model: Any) -> None:
        """A subclassed model gets its weights, and maybe its layers, within its first batch."""
        plain = model.call

        @functools.wraps(plain)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not (self._in_batch and _has_values()):
                return plain(*args, **kwargs)
            self._tap(model, is_built=True)
            return model.call(*args, **kwargs)

        self._patches.replace(model, "call", call)

    def _layer(self, path: str, layer: Any) -> Layer:
        return Layer(
            path,
            type(layer).__name__,
            source=layer,
            parameters=lambda: self._tensors_of(layer._trainable_variables),
            buffers=lambda: self._tensors_of(layer._non_trainable_variables),
            # Keras' own layers often drive their parts with no call, as an LSTM does its cell.
            expects_calls=False,
        )

    def _tensors_of(self, variables: list[Any]) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        for index, variable in enumerate(variables):
            key = f"{variable.name}_{index}" if variable.name in tensors else variable.name
            if self._uses_autograd:
                tensors[key] = variable.value
            else:
                tensors[key] = self._lend(variable, functools.partial(self._convert, variable))
        return tensors

    def _reporting(self, plain: Callable[..., Any], reporters: Reporters) -> Callable[..., Any]:
        before, after = reporters

        @functools.wraps(plain)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._in_batch or self._recorder.is_idle() or not _has_values():
                return plain(*args, **kwargs)
            self._depth += 1
            try:
                before(args, kwargs)
                self._release()
                output = plain(*args, **kwargs)
                after(None, None, output)
                return output
            finally:
                self._depth -= 1

        return call

    def _saving_loss(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            loss = plain(*args, **kwargs)
            if self._in_batch and loss is not None and _has_values():
                self.saw_loss = True
                self.save_scalar("loss", keras.ops.mean(loss))
            return loss

        return compute_loss

    def _giving_gradients(self, optimizer: Any) -> Callable[..., Any]:
        plain = optimizer.apply

        def apply(grads: Any, trainable_variables: Any = None) -> Any:
            grads = list(grads)
            if self._in_batch and _has_values():
                variables = trainable_variables or optimizer._trainable_variables
                self._give_gradients(zip(variables, grads, strict=False))
            return plain(grads, trainable_variables)

        return apply
