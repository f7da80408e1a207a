"""The part that the callbacks for Hugging Face and Lightning share."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensortap import _arguments as check
from tensortap._errors import ArgumentError, NonFiniteError, SpikeError, TensortapError, warn
from tensortap._record.hook import Hook
from tensortap._record.options import HookOptions, parse_options

if TYPE_CHECKING:
    import torch

Log = Callable[[dict[str, float], int], None]

# A trainer may fail without telling its callbacks, and a notebook then starts another.
_recording: weakref.WeakValueDictionary[check.Location, Hook] = weakref.WeakValueDictionary()
_unfinished: set[check.Location] = set()
# How many trainings have run to their end, by `out_dir`.
_finished: Counter[check.Location] = Counter()


class TrainingRecorder:
    """Makes a hook for each training, and keeps its TRAIN steps equal to the trainer's count."""

    def __init__(self, out_dir: check.PathLike, options: HookOptions) -> None:
        for name in ("auto_step", "resume_from_step"):
            if name in options:
                raise ArgumentError(f"the callback takes its steps from the trainer. Drop {name}.")
        parse_options(options)
        self._out_dir = self._folder = check.location("out_dir", out_dir).absolute()
        self._options = options
        self._hook: Hook | None = None
        self._step = 0

    def __getstate__(self) -> dict[str, object]:
        """A trainer may be pickled with its callbacks, and the copy does not record."""
        return {**vars(self), "_hook": None}

    @property
    def hook(self) -> Hook:
        if self._hook is None:
            raise ArgumentError("the callback has a hook only while its trainer trains.")
        return self._hook

    @property
    def is_recording(self) -> bool:
        # Another callback may have taken the folder over, after this one's trainer had failed.
        return self._hook is not None and _recording.get(self._folder) is self._hook

    @property
    def updates(self) -> int:
        """How often the optimizers have stepped in this training."""
        return self.hook._hooks.optimizers.updates

    def begin(
        self,
        model: torch.nn.Module,
        optimizers: list[Any],
        scaler: Any,
        step: int,
        log: Log,
        trial: str = "",
    ) -> None:
        """Start a run, or resume one at `step`. A trial of a search has a folder of its own.

        `log` takes the vitals and the incidents to the trainer's loggers.
        """
        import torch

        from tensortap._record.optimizer_hooks import is_optimizer

        self.end(has_failed=True)
        self._choose_folder(step, trial)
        folder = self._folder
        if left_open := _recording.get(folder):
            _close(left_open)
        options: HookOptions = {**self._options, "auto_step": False}
        if options.get("watch", True):
            options["log"] = _to_both(log, options.get("log"))
        # A retry hides the failed attempt, as any resume does, and deletes nothing.
        if step > 0 or (folder in _unfinished and not options.get("overwrite")):
            options.update({"resume_from_step": step, "overwrite": False})

        def register(hook: Hook) -> None:
            hook.register_module(model)
            for optimizer in optimizers:
                if is_optimizer(optimizer):
                    is_known = isinstance(scaler, torch.amp.GradScaler)
                    hook.register_optimizer(optimizer, scaler if is_known else None)
                else:
                    warn(
                        f"a {type(optimizer).__name__} takes no hooks, so its state and updates "
                        "are not recorded. Use save_tensor for them."
                    )

        self._hook = _recording[folder] = Hook._with_models(self._folder, options, register)
        _unfinished.add(folder)
        self._step = step

    def _choose_folder(self, step: int, trial: str) -> None:
        if trial:
            self._folder = self._out_dir / trial
        elif self._options.get("overwrite"):
            self._folder = self._out_dir
        elif step == 0 and _finished[self._out_dir] and not _is_gone(self._out_dir):
            self._folder = self._out_dir / f"training-{_finished[self._out_dir] + 1}"
            warn(f"the trainer has begun anew, so this training is recorded to {self._folder}.")

    def advance_to(self, step: int) -> None:
        """End TRAIN steps until `step` is the next."""
        if self._step < step:
            self._step = step
            self.hook._recorder.advance_to(step)
            self.hook._deliver()

    def end_evaluation(self) -> None:
        """End the open step, unless it is one of training."""
        if self._hook is not None:
            self._hook._recorder.end_evaluation()
            self._hook._deliver()

    def end(self, *, has_failed: bool = False) -> None:
        hook, self._hook = self._hook, None
        if hook is None:
            return
        if not has_failed:
            _finished[self._out_dir] += 1
            _unfinished.discard(self._folder)
        _close(hook)


def _to_both(of_trainer: Log, of_user: Callable[..., object] | None) -> Log:
    def log(metrics: dict[str, float], step: int) -> None:
        # A trainer logs its loss itself.
        of_trainer({name: value for name, value in metrics.items() if name != "vitals/loss"}, step)
        if of_user is not None:
            of_user(metrics, step=step)

    return log


def _is_gone(folder: check.Location) -> bool:
    return isinstance(folder, Path) and not folder.exists()


def _close(hook: Hook) -> None:
    try:
        hook.close()
    except TensortapError as error:
        if isinstance(error, NonFiniteError | SpikeError):
            raise
        # The user has had a warning of the fault, and the trainer has yet to save its model.
