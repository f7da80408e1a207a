"""A callback for the Trainer of Hugging Face's transformers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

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

    @property
    def hook(self) -> Hook:
        """The hook, for saving values of your own. It exists only while the trainer trains."""
        return self._recorder.hook

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = kwargs.get("optimizer")
        optimizers = [] if optimizer is None else [optimizer]
        scaler = getattr(optimizer, "scaler", None)
        self._recorder.begin(kwargs["model"], optimizers, scaler, state.global_step)

    # No event announces an evaluation, so the mode is left to follow the model's flag.
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._recorder.end_evaluation()  # Another callback may have run the model in eval mode.

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._recorder.advance_to(state.global_step)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._recorder.end_evaluation()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._recorder.end()
