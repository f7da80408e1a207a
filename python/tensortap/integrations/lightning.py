"""A callback for Lightning's Trainer, of the package `lightning` or `pytorch_lightning`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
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
        self._last_batch_step = -1

    @property
    def hook(self) -> Hook:
        """The hook, for saving values of your own. It exists only while the trainer trains."""
        return self._recorder.hook

    # In any earlier callback, the step of a checkpoint has not been restored yet.
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._last_batch_step = -1
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._recorder.begin(pl_module, trainer.optimizers, scaler, trainer.global_step)

    # A step ends only as the next begins, so that what others save at a batch's end stays in it.
    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self.hook.set_mode(modes.TRAIN)
        self._recorder.advance_to(trainer.global_step)
        self._last_batch_step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._save_loss(outputs)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._recorder.is_recording:
            # Steps cannot nest, so one that still awaits micro-batches ends here too.
            self._recorder.advance_to(max(trainer.global_step, self._last_batch_step + 1))
            self.hook.set_mode(modes.EVAL)

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._recorder.end_evaluation()

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if self._recorder.is_recording:
            self._save_loss(outputs)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._recorder.end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._recorder.end()

    def _save_loss(self, outputs: object) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.numel() == 1:
            self.hook.save_scalar("loss", loss)
