"""Records a Keras 3 model, on the torch or the TensorFlow backend. See docs/keras-mxnet.md."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensortap import _arguments as check
from tensortap._errors import ArgumentError, DependencyError, warn
from tensortap._library import require_torch
from tensortap._modes import modes
from tensortap._record.hook import Hook
from tensortap._record.options import HookOptions

require_torch()
try:
    import keras
except ImportError as error:
    raise DependencyError(
        f"this needs Keras 3, which cannot be imported ({error}). Run: pip install keras, and set "
        "KERAS_BACKEND to torch or tensorflow."
    ) from error
if not hasattr(keras, "ops") or keras.backend.backend() not in ("torch", "tensorflow"):
    raise DependencyError("this needs Keras 3, with KERAS_BACKEND set to torch or tensorflow.")

from tensortap.integrations._keras_hook import ON_TORCH, KerasHook, runs_eagerly  # noqa: E402

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["TensortapCallback"]

_COMPILED = (
    "this model runs under torch.compile, so only its weights, gradients and losses are recorded. "
    "Layer values need jit_compile=False in model.compile()."
    if ON_TORCH
    else "this model runs under tf.function, so only its weights and losses are recorded. Layer "
    "values and gradients need run_eagerly=True in model.compile()."
)


def _loss_sums(model: Any) -> dict[str, tuple[float, float]]:
    return {
        metric.name: (float(metric.total.numpy()), float(metric.count.numpy()))
        for metric in model.metrics
        if isinstance(metric, keras.metrics.Mean) and "loss" in metric.name.split("_")
    }


class TensortapCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Records a Keras model. Each batch of `fit`, `evaluate` and `predict` is a step.

    Args:
        out_dir: The folder of the run.
        **options: Those of `tensortap.Hook`, except for `auto_step`.

    Example:
        >>> with TensortapCallback("runs/a") as callback:
        ...     model.fit(x, y, callbacks=[callback])
    """

    def __init__(self, out_dir: check.PathLike, **options: Unpack[HookOptions]) -> None:
        super().__init__()
        if "auto_step" in options:
            raise ArgumentError("auto_step does not apply, since each batch is a step. Remove it.")
        self._hook = KerasHook(out_dir, **options)
        self._hook.set_mode(modes.TRAIN)
        self._fitting = self._step_is_open = self._warned = False
        self._sums: dict[str, tuple[float, float]] = {}

    @property
    def hook(self) -> Hook:
        return self._hook

    def save_tensor(
        self, name: str, value: object, collections: str | Iterable[str] = "default"
    ) -> None:
        """Save a value in the step of the latest batch. Outside `fit`, it goes to the next step.

        Args:
            name: The name to read it back under.
            value: A tensor of the backend, an array, a number, or a nested list of numbers.
            collections: The collection or collections that it joins.
        """
        self._hook.save_tensor(name, value, collections)

    def save_scalar(self, name: str, value: object) -> None:
        """Save one number, in the same step as `save_tensor` would."""
        self._hook.save_scalar(name, value)

    def close(self) -> None:
        """End the run. It also runs at exit."""
        self._hook.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def on_train_begin(self, logs: object = None) -> None:
        self._fitting = True
        self._begin(modes.TRAIN)

    def on_test_begin(self, logs: object = None) -> None:
        self._begin(modes.EVAL)

    def on_predict_begin(self, logs: object = None) -> None:
        self._begin(modes.PREDICT)

    def on_train_end(self, logs: object = None) -> None:
        self._fitting = False
        self._hook.set_mode(modes.TRAIN)
        self._end()

    def on_test_end(self, logs: object = None) -> None:
        self._end()

    def on_predict_end(self, logs: object = None) -> None:
        self._end()

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        self._begin_batch(modes.TRAIN)

    def on_test_batch_begin(self, batch: int, logs: object = None) -> None:
        self._begin_batch(modes.EVAL)

    def on_predict_batch_begin(self, batch: int, logs: object = None) -> None:
        self._begin_batch(modes.PREDICT)

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self._end_batch()

    def on_test_batch_end(self, batch: int, logs: object = None) -> None:
        self._end_batch()

    def on_predict_batch_end(self, batch: int, logs: object = None) -> None:
        self._hook.end_batch()

    def _begin(self, mode: modes) -> None:
        self._end_step()
        self._hook.unpatch()  # An exception may have left patches, or `compile` changed the model.
        self._hook.set_mode(mode)
        if not runs_eagerly(self.model) and not self._warned:
            self._warned = True
            warn(_COMPILED)

    def _end(self) -> None:
        if self._fitting:
            return
        self._end_step()
        self._hook.unpatch()
        self._hook._recorder.flush(True)  # An outage of a bucket must not hold up the program.
        self._hook._deliver()

    def _end_step(self) -> None:
        if self._step_is_open:
            self._step_is_open = False
            self._hook.step()

    def _begin_batch(self, mode: modes) -> None:
        self._hook.set_mode(mode)
        self._step_is_open = True
        self._hook.begin_batch(self.model)
        self._sums = {} if mode == modes.PREDICT else _loss_sums(self.model)

    def _end_batch(self) -> None:
        self._hook.end_batch()
        # Keras logs means over the epoch so far. The batch's own loss is what their sums grew by.
        for name, (total, count) in _loss_sums(self.model).items():
            total_before, count_before = self._sums.get(name, (0, 0))
            if count > count_before and not (name == "loss" and self._hook.saw_loss):
                self._hook.save_scalar(name, (total - total_before) / (count - count_before))
