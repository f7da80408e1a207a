"""The hook behind the Keras callback. It reports layers, weights, gradients and losses."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import keras
import torch
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from tensortap._record import tensors
from tensortap._record.patches import Patches
from tensortap._record.sources import Frontend
from tensortap.integrations._foreign import ForeignHook, ForeignModel, Reporters

ON_TORCH = keras.backend.backend() == "torch"
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf


def runs_eagerly(model: Any) -> bool:
    if ON_TORCH:
        return not model.jit_compile
    return bool(model.run_eagerly or tf.config.functions_run_eagerly())


def _has_values() -> bool:
    """False while Keras calls layers only to find their shapes, or to trace them."""
    return not in_symbolic_scope() and (ON_TORCH or tf.executing_eagerly())


def _walk(layer: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    for child in layer._flatten_layers(include_self=False, recursive=False):
        if id(child) not in seen and not isinstance(child, keras.layers.InputLayer):
            seen.add(id(child))
            yield path + child.name, child
            yield from _walk(child, f"{path}{child.name}.", seen)


def _optimizers(model: Any) -> list[Any]:
    """This includes those that a custom `train_step` keeps as attributes of its own."""
    held = [one for one in vars(model).values() if isinstance(one, keras.optimizers.Optimizer)]
    return list({id(one): one for one in held}.values())


class KerasHook(ForeignHook):
    """Each batch is a step, whether it calls the model once, twice or not at all."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._patches = Patches()
        self._is_patched = self._in_batch = self._uses_autograd = False
        self._depth = 0
        self.saw_loss = False

    def _frontend(self) -> Frontend:
        return dataclasses.replace(super()._frontend(), conventions="keras")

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
        return tensors.as_tensor("a Keras tensor", tf.convert_to_tensor(array))

    def _activation_of(self, layer: Any) -> tuple[str, bool]:
        layout = getattr(layer, "data_format", None) or keras.config.image_data_format()
        name = getattr(getattr(layer, "activation", None), "__name__", "")
        if isinstance(layer, keras.layers.ReLU) and not layer.negative_slope:
            name = "relu"
        # A recurrent layer's activation is within its gates.
        is_recurrent = isinstance(layer, keras.layers.RNN) or hasattr(layer, "state_size")
        return "" if is_recurrent else name, layout == "channels_last"

    def begin_batch(self, model: Any) -> None:
        if not self._is_patched:
            self._patch(model)
        self._in_batch, self.saw_loss = True, False
        self._recorder.begin_iteration()
        self._deliver()

    def end_batch(self) -> None:
        self._in_batch = False
        self._deliver()

    def unpatch(self) -> None:
        self._patches.undo()
        self._is_patched = self._in_batch = False

    def close(self) -> None:
        self.unpatch()
        super().close()

    def _deliver(self) -> None:
        # Keras would replace an exception that leaves a layer, and so lose the finding.
        if self._depth == 0:
            super()._deliver()

    def _patch(self, model: Any, is_built: bool = False) -> None:
        self._patches.undo()
        eager, optimizers = runs_eagerly(model), _optimizers(model)
        # Within a LossScaleOptimizer, only the inner optimizer sees the unscaled gradients.
        inner = [getattr(one, "inner_optimizer", one) for one in optimizers]
        self._uses_autograd = ON_TORCH and inner == optimizers
        if not (is_built or model.built):
            if eager:
                self._patch_once_built(model)
            return
        self._is_patched = True
        found = [("", model), *_walk(model, "", {id(model)})]
        uses = Counter(layer.name for _, layer in found[1:])
        named = ForeignModel(
            [
                (layer.name if path and uses[layer.name] == 1 else path, layer)
                for path, layer in found
            ]
        )
        self._add_model(named, may_end_steps=False)
        for optimizer in inner if eager or ON_TORCH else []:
            self._patches.replace(optimizer, "apply", self._reporting_gradients(optimizer))
        if not eager:
            return
        for (_, layer), pair in zip(found, named.reporters, strict=True):
            self._patches.replace(layer, "call", self._reporting(layer.call, pair))
        self._patches.replace(model, "compute_loss", self._saving_loss(model.compute_loss))

    def _patch_once_built(self, model: Any) -> None:
        """A subclassed model gets its weights, and maybe its layers, within its first batch."""
        plain = model.call

        @functools.wraps(plain)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not (self._in_batch and _has_values()):
                return plain(*args, **kwargs)
            self._patch(model, is_built=True)
            return model.call(*args, **kwargs)

        self._patches.replace(model, "call", call)

    def _variables_of(self, layer: Any) -> Iterator[tuple[str, Any, bool]]:
        for is_buffer in (False, True):
            variables = layer._non_trainable_variables if is_buffer else layer._trainable_variables
            names = [variable.name for variable in variables]
            for index, (name, variable) in enumerate(zip(names, variables, strict=True)):
                yield f"{name}_{index}" if name in names[:index] else name, variable, is_buffer

    def _value_of(self, variable: Any) -> torch.Tensor | None:
        value = self._convert(variable)
        # The recorder would follow the gradient of a tensor that requires one.
        return value if value is None or self._uses_autograd else value.detach()

    def _reporting(self, plain: Callable[..., Any], reporters: Reporters) -> Callable[..., Any]:
        before, after = reporters

        @functools.wraps(plain)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._in_batch or self._recorder.is_idle() or not _has_values():
                return plain(*args, **kwargs)
            self._depth += 1
            try:
                before(args, kwargs)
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

    def _reporting_gradients(self, optimizer: Any) -> Callable[..., Any]:
        plain = optimizer.apply

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def report(grads: list[Any], variables: Any) -> None:
            if not self._in_batch or not _has_values():
                return
            pairs = zip(variables or optimizer._trainable_variables, grads, strict=False)
            # The recorder reads `.grad` by itself, but torch.autograd.grad sets none.
            self._report_gradients(
                (variable, gradient)
                for variable, gradient in pairs
                if not self._uses_autograd or variable.value.grad is None
            )

        def apply(grads: Any, trainable_variables: Any = None) -> Any:
            grads = list(grads)
            report(grads, trainable_variables)
            return plain(grads, trainable_variables)

        return apply
