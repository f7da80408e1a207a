"""A callback for the Trainer of Hugging Face's transformers."""

from __future__ import annotations

import functools
import sys
import traceback
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers import Trainer, TrainerCallback

from tensortap._record.patches import Patches
from tensortap.integrations._training import TrainingRecorder

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tensortap._arguments import PathLike
    from tensortap._record.hook import Hook
    from tensortap._record.options import HookOptions

__all__ = ["TensortapCallback"]


class TensortapCallback(TrainerCallback):  # type: ignore[misc]
    """Records `trainer.train()`. The run's steps are the trainer's global steps.

    Args:
        out_dir: The folder of the run.
        **options: Those of `tensortap.Hook`, except for `auto_step` and `resume_from_step`.

    Example:
        >>> Trainer(model, args, callbacks=[TensortapCallback("runs/a")]).train()
    """

    def __init__(self, out_dir: PathLike, **options: Unpack[HookOptions]) -> None:
        self._recorder = TrainingRecorder(out_dir, options)
        self._patches = Patches()
        self._losses: list[Tensor] = []  # One for each micro-batch of the open step.
        self._metrics: dict[str, float] = {}  # They wait for the trainer's next log.

    @property
    def hook(self) -> Hook:
        """The hook, for saving values of your own. It exists only while the trainer trains."""
        return self._recorder.hook

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer, trainer = kwargs.get("optimizer"), _calling_trainer()
        optimizers = [] if optimizer is None else [optimizer]
        scaler = getattr(optimizer, "scaler", None)
        trial = _name_of_trial(trainer) if state.is_hyper_param_search and trainer else ""
        self._patches.undo()
        self._losses.clear()
        self._metrics = {}
        metrics = self._metrics

        def keep(new: dict[str, float], _step: int) -> None:
            metrics.pop("vitals/step", None)
            metrics.update(new)

        self._recorder.begin(kwargs["model"], optimizers, scaler, state.global_step, keep, trial)
        if trainer is not None:
            self._follow_losses(trainer)
            self._join_logs(trainer)

    # No event announces an evaluation, so the mode is left to follow the model's flag.
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._recorder.end_evaluation()  # Another callback may have run the model in eval mode.

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The trainer has scaled the micro-batches' losses so that their sum is the batch's loss.
        losses, self._losses = self._losses, []
        if losses:
            self.hook.save_scalar("loss", sum(losses[1:], losses[0]))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._recorder.advance_to(state.global_step)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._recorder.end_evaluation()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._patches.undo()
        self._recorder.end()

    def _join_logs(self, trainer: Trainer) -> None:
        """The event `on_log` comes to this callback only after the loggers have had it."""
        plain, metrics = trainer.log, self._metrics

        @functools.wraps(plain)
        def log(logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
            # The trainer's last log has the incidents since the last log of its training loss.
            if "loss" in logs or "train_loss" in logs:
                logs = logs | {
                    k: v for k, v in metrics.items() if "loss" in logs or k.startswith("incidents/")
                }
                metrics.clear()
            return plain(logs, *args, **kwargs)

        self._patches.replace(trainer, "log", log)

    def _follow_losses(self, trainer: Trainer) -> None:
        """No event has the loss, and a subclass like DPOTrainer computes it outside the model."""
        train, predict = trainer.training_step, trainer.prediction_step
        hook = weakref.ref(self.hook)

        def is_current() -> bool:
            """These methods stay behind if the trainer fails, or if the program wraps them."""
            return self._recorder.is_recording and self.hook is hook()

        @functools.wraps(train)
        def training_step(*args: Any, **kwargs: Any) -> Any:
            loss = train(*args, **kwargs)
            if isinstance(loss, Tensor) and is_current():
                self._losses.append(loss.detach().float().mean())
            return loss

        @functools.wraps(predict)
        def prediction_step(*args: Any, **kwargs: Any) -> Any:
            result = predict(*args, **kwargs)
            if isinstance(result[0], Tensor) and is_current():
                self.hook.save_scalar("loss", result[0].float().mean())
            return result

        self._patches.replace(trainer, "training_step", training_step)
        self._patches.replace(trainer, "prediction_step", prediction_step)


def _calling_trainer() -> Trainer | None:
    """A callback is not given its trainer, so only the stack links the two."""
    owners = (frame.f_locals.get("self") for frame, _line in traceback.walk_stack(sys._getframe()))
    return next((owner for owner in owners if isinstance(owner, Trainer)), None)


def _name_of_trial(trainer: Trainer) -> str:
    """The name of the folder that the trainer gives the trial's checkpoints, such as "run-0"."""
    return Path(trainer._get_output_dir(trainer._trial)).name
