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
    """Records `trainer.train()` into `out_dir`. The options are those of tensortap.Hook."""

    def __init__(self, out_dir: PathLike, **options: Unpack[HookOptions]) -> None:
        self._recorder = TrainingRecorder(out_dir, options)

    @property
    def hook(self) -> Hook:
        """For saving values of your own, while the trainer trains."""
        return self._recorder.hook

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = kwargs.get("optimizer")
        optimizers = [] if optimizer is None else [optimizer]
        scaler = getattr(optimizer, "scaler", None)
        self._recorder.begin(kwargs["model"], optimizers, scaler, state.global_step)

    # No event announces an evaluation, so the mode is left to follow the model's flag.
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._recorder.end_evaluation()  # Another callback may have tried the model out.

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._recorder.reach(state.global_step)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._recorder.end_evaluation()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._recorder.end()
