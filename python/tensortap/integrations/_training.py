"""The part that the callbacks for Hugging Face and Lightning share."""

from __future__ import annotations

import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensortap import _arguments as check
from tensortap._errors import ArgumentError, NonFiniteError, TensortapError, warn
from tensortap._record.hook import Hook
from tensortap._record.options import HookOptions, parse_options

if TYPE_CHECKING:
    import torch

# A trainer may fail without telling its callbacks, and a notebook then starts another.
_recording: weakref.WeakValueDictionary[Path, Hook] = weakref.WeakValueDictionary()


class TrainingRecorder:
    """Makes a hook for each training, and keeps its TRAIN steps equal to the trainer's count."""

    def __init__(self, out_dir: check.PathLike, options: HookOptions) -> None:
        for name in ("auto_step", "resume_from_step"):
            if name in options:
                raise ArgumentError(f"the callback takes its steps from the trainer. Drop {name}.")
        parse_options(options)
        self._folder = check.path("out_dir", out_dir)
        self._options = options
        self._hook: Hook | None = None
        self._step = 0

    @property
    def hook(self) -> Hook:
        if self._hook is None:
            raise ArgumentError("the callback has a hook only while its trainer trains.")
        return self._hook

    @property
    def is_recording(self) -> bool:
        return self._hook is not None

    def begin(self, model: torch.nn.Module, optimizers: list[Any], scaler: Any, step: int) -> None:
        import torch

        if left_open := _recording.get(self._folder.absolute()):
            left_open.close()
        options: HookOptions = {**self._options, "auto_step": False}
        if step > 0:
            options.update({"resume_from_step": step, "overwrite": False})
        self._hook = _recording[self._folder.absolute()] = Hook(self._folder, **options)
        self._step = step
        self._hook.register_module(model)
        for optimizer in optimizers:
            if isinstance(optimizer, torch.optim.Optimizer):
                is_known = isinstance(scaler, torch.amp.GradScaler)
                self._hook.register_optimizer(optimizer, scaler if is_known else None)
            else:
                warn(
                    f"a {type(optimizer).__name__} takes no hooks, so its state and updates are "
                    "not recorded. Use save_tensor for them."
                )

    def advance_to(self, step: int) -> None:
        """End TRAIN steps until `step` is the next."""
        while self._step < step:
            self._step += 1
            self.hook.step()

    def end_evaluation(self) -> None:
        """End the open step, unless it is one of training."""
        if self._hook is not None:
            self._hook._recorder.end_evaluation()
            self._hook._deliver()

    def end(self) -> None:
        hook, self._hook = self._hook, None
        try:
            if hook is not None:
                hook.close()
        except TensortapError as error:
            if isinstance(error, NonFiniteError):
                raise
            # The user has had a warning of the fault, and the trainer has yet to save its model.
