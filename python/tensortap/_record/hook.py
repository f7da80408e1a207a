"""The recorder's Python face."""

from __future__ import annotations

import atexit
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tensortap import _arguments as check
from tensortap._config import Collection
from tensortap._errors import ArgumentError, NonFiniteError, TensortapError, TensortapWarning, warn
from tensortap._modes import ModeLike, as_mode
from tensortap._record.options import HookOptions, parse_options
from tensortap._record.torch_check import require_torch

if TYPE_CHECKING:
    import torch
    from typing_extensions import Self, Unpack

# Keeps a hook recording though the user holds no reference to it, and closes it at exit.
_open_hooks: set[Hook] = set()


class Hook:
    """Records models, and whatever else is saved to it, into the folder `out_dir`."""

    _scheme = "tensortap"

    def __init__(self, out_dir: check.PathLike, **options: Unpack[HookOptions]) -> None:
        folder = check.path("out_dir", out_dir)
        self._folder = folder.absolute()
        self._options = parse_options(options)
        require_torch()
        import multiprocessing.util

        from tensortap import _capture
        from tensortap._record import torch_api as _glue

        weak_deliver = weakref.WeakMethod(self._deliver)

        def deliver() -> None:
            if method := weak_deliver():
                method()

        self._recorder = _capture.Recorder(
            folder,
            self._options,
            self._scheme,
            *_glue.rank_and_world_size(),
            self._flattener(),
            deliver,
        )
        self._as_tensor = _glue.as_tensor
        self._taps = _glue.Taps(self._recorder, deliver, is_full=self._options.watch == "full")
        self._collections: dict[str, Collection] = {}
        _open_hooks.add(self)
        if multiprocessing.parent_process():  # A forked child ends without running atexit.
            multiprocessing.util.Finalize(None, _close_all, exitpriority=0)

    def register_module(self, module: torch.nn.Module, name: str | None = None) -> None:
        """Record `module` and all modules within it. `name` names it, and prefixes their paths."""
        self._taps.add_model(module, check.optional_text("name", name), is_loss=False)

    def register_loss(self, module: torch.nn.Module) -> None:
        """Record the outputs of `module` as losses."""
        self._taps.add_model(module, None, is_loss=True)

    def register_optimizer(
        self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        """Let a TRAIN step last until `optimizer` has stepped. `scaler` unscales the gradients."""
        self._taps.add_optimizer(optimizer, scaler)

    def set_mode(self, mode: ModeLike) -> None:
        """Set the mode of all later steps, whatever the model's `training` flag says."""
        self._recorder.set_mode(as_mode(mode).value)
        self._deliver()

    def step(self) -> None:
        """End the open step."""
        self._recorder.step()
        self._deliver()

    def save_tensor(
        self, name: str, value: object, collections: str | Iterable[str] = "default"
    ) -> None:
        """Store `value` as it is now, raw, whatever the schedule."""
        name = check.text("name", name)
        names = check.texts("collections", collections)
        self._recorder.save_tensor(name, self._as_tensor(name, value), names)
        self._deliver()

    def save_scalar(self, name: str, value: object) -> None:
        """Store a number, or a tensor of one element, whatever the schedule."""
        name = check.text("name", name)
        self._recorder.save_scalar(name, self._as_tensor(name, value))
        self._deliver()

    def get_collection(self, name: str) -> Collection:
        """The collection, whose settings can be assigned to. It is created if it is new."""
        if check.text("name", name) not in self._collections:
            self._hold(Collection(name, self._recorder.collection_patterns(name)))
        return self._collections[name]

    def add_collection(self, collection: Collection) -> None:
        """Save this collection from the next step on. It replaces any of the same name."""
        if not isinstance(collection, Collection):
            check.refuse("collection", "a tensortap.Collection", collection)
        self._apply(collection, enable=True)
        self._hold(collection)

    def flush(self) -> bool:
        """Return True once every ended step is in the files, or False if recording has stopped."""
        written = self._recorder.flush()
        self._deliver()
        return written

    def close(self) -> None:
        """End the step, write everything and remove every hook. Raises if recording had failed."""
        other_error_in_flight = sys.exc_info()[0] is not None
        _open_hooks.discard(self)
        self._taps.remove()
        while self._collections:
            self._collections.popitem()[1]._listeners.remove(self._apply)
        try:
            self._recorder.close()
        except TensortapError:
            if not other_error_in_flight:
                raise
        finally:
            self._deliver()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A model that keeps its hook as an attribute can still be copied."""
        return self

    @staticmethod
    def _flattener() -> Callable[[object, object], list[tuple[str, torch.Tensor]]]:
        from tensortap._record import torch_api as _glue

        return _glue.flatten

    def _hold(self, collection: Collection) -> None:
        if replaced := self._collections.get(collection.name):
            replaced._listeners.remove(self._apply)
        self._collections[collection.name] = collection
        collection._listeners.append(self._apply)

    def _apply(self, collection: Collection, enable: bool = False) -> None:
        self._recorder.set_collection(collection, enable)
        self._taps.update()

    def _deliver(self) -> None:
        finding = self._recorder.take_alarm() if self._recorder.has_news() else None
        self._taps.prepare_next_calls()
        if self._recorder.has_news():
            self._recorder.warn()
        if finding is None:
            return
        action = self._options.on_nonfinite
        if callable(action):
            action(finding)
        elif action == "raise":
            raise NonFiniteError(finding)
        else:
            warn(finding.message)


def attach(
    model: torch.nn.Module,
    out_dir: check.PathLike,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    scaler: torch.amp.GradScaler | None = None,
    **options: Unpack[HookOptions],
) -> Hook:
    """Make a Hook, and register the model, the optimizer and the scaler with it."""
    require_torch()
    from tensortap._record import torch_api as _glue

    # Before the hook exists, since making it may overwrite a run.
    _glue.check_module("model", model)
    if optimizer is not None:
        _glue.check_optimizer(optimizer, scaler)
    elif scaler is not None:
        raise ArgumentError("scaler needs the optimizer that it steps. Pass optimizer too.")

    hook = Hook(out_dir, **options)
    try:
        hook.register_module(model)
        if optimizer is not None:
            hook.register_optimizer(optimizer, scaler)
    except BaseException:
        hook.close()
        raise
    return hook


@atexit.register
def _close_all() -> None:
    for hook in list(_open_hooks):
        with warnings.catch_warnings():
            if not hook._options.dry_run and not hook._folder.exists():
                warnings.simplefilter("ignore", TensortapWarning)  # A temporary folder is gone.
            try:
                hook.close()
            except ArgumentError as error:
                warn(str(error))
            except TensortapError:
                pass  # It was given as a warning.
