"""A callback for Lightning's Trainer, of the package `lightning` or `pytorch_lightning`."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tensortap._modes import modes
from tensortap.integrations._training import TrainingRecorder

# The two packages have the same API, but each refuses the other's callbacks.
if "lightning" in sys.modules or (
    "pytorch_lightning" not in sys.modules and find_spec("lightning")
):
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tensortap._arguments import PathLike
    from tensortap._record.hook import Hook
    from tensortap._record.options import HookOptions

__all__ = ["TensortapCallback"]


@dataclass
class _Batch:
    """The latest batch of training, and the counts at its start."""

    step: int = -1
    global_step: int = 0
    updates: int = 0
    backward_losses: list[Tensor] = field(default_factory=list)


class TensortapCallback(Callback):  # type: ignore[misc]
    """Records `trainer.fit()`. The run's steps are the trainer's global steps.

    Args:
        out_dir: The folder of the run.
        **options: Those of `tensortap.Hook`, except for `auto_step` and `resume_from_step`.

    Example:
        >>> Trainer(callbacks=[TensortapCallback("runs/a")]).fit(model, loader)
    """

    def __init__(self, out_dir: PathLike, **options: Unpack[HookOptions]) -> None:
        self._recorder = TrainingRecorder(out_dir, options)
        self._batch = _Batch()
        self._uncounted_steps = 0  # The updates that `global_step` has left out.
        self._losses: list[list[Tensor]] = []  # Those of each micro-batch of the open step.
        self._returns_loss = True  # If not, those are what `manual_backward` was given.

    @property
    def hook(self) -> Hook:
        """The hook, for saving values of your own. It exists only while the trainer trains."""
        return self._recorder.hook

    # In any earlier callback, the step of a checkpoint has not been restored yet.
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._batch, self._uncounted_steps, self._losses = _Batch(), 0, []
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        log = functools.partial(_log, weakref.ref(trainer))
        self._recorder.begin(pl_module, trainer.optimizers, scaler, trainer.global_step, log)

    # A step ends only as the next begins, so that what others save at a batch's end stays in it.
    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        step = trainer.global_step + self._uncounted_steps
        self.hook.set_mode(modes.TRAIN)
        self._recorder.advance_to(step)
        self._batch = _Batch(step, trainer.global_step, self._recorder.updates)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._recorder.is_recording and not pl_module.automatic_optimization:
            self._batch.backward_losses.append(loss.detach().float().mean())

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        # Lightning has divided the loss by the number of micro-batches, even in a last, short step.
        factor = trainer.accumulate_grad_batches
        returned = [loss * factor for loss in _returned_loss(outputs)]
        self._losses.append(returned or self._batch.backward_losses)
        self._returns_loss = bool(returned) or not self._batch.backward_losses
        if trainer.global_step == self._batch.global_step:
            # An optimizer that is not Lightning's own wrapper leaves `global_step` as it is.
            if self._recorder.updates == self._batch.updates and not _has_own_optimizer(pl_module):
                return
            self._uncounted_steps += 1
        self._save_training_losses()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._recorder.is_recording:
            # Steps cannot nest, so one that still awaits micro-batches ends here too.
            self._save_training_losses()
            step = trainer.global_step + self._uncounted_steps
            self._recorder.advance_to(max(step, self._batch.step + 1))
            self.hook.set_mode(modes.EVAL)

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._recorder.end_evaluation()

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        for loss in _returned_loss(outputs) if self._recorder.is_recording else ():
            self.hook.save_scalar("loss", loss)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._recorder.is_recording:
            self._save_training_losses()
        self._recorder.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._recorder.end(has_failed=True)

    def _save_training_losses(self) -> None:
        """Save the loss of the whole update. A GAN's batch has one loss for each optimizer."""
        batches, self._losses = self._losses, []
        for position in range(max(map(len, batches), default=0)):
            losses = [batch[position] for batch in batches if position < len(batch)]
            # A module that accumulates by hand has divided its losses itself.
            count = len(losses) if self._returns_loss else 1
            self.hook.save_scalar("loss", sum(losses[1:], losses[0]) / count)


def _log(weak_trainer: Callable[[], Any], metrics: dict[str, float], _step: int) -> None:
    if (trainer := weak_trainer()) is None:
        return
    # Lightning's own metrics have this step. With several optimizers it is not `global_step`.
    step, interval = trainer.fit_loop.epoch_loop._batches_that_stepped, trainer.log_every_n_steps
    has_incident = any(name.startswith("incidents/") for name in metrics)
    if metrics and (has_incident or (interval > 0 and (step + 1) % interval == 0)):
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=step)


def _returned_loss(outputs: object) -> list[Tensor]:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    return [loss.detach()] if isinstance(loss, Tensor) and loss.numel() == 1 else []


def _has_own_optimizer(pl_module: Any) -> bool:
    """Whether the module updates itself without any optimizer that the trainer knows."""
    known = (group for one in pl_module.trainer.optimizers for group in one.param_groups)
    return not pl_module.automatic_optimization and not any(group["params"] for group in known)
