"""Hook and attach, the Python frontend of the recorder."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensortap import _arguments as check
from tensortap import _store
from tensortap._arguments import as_mode
from tensortap._config import Collection
from tensortap._errors import (
    ArgumentError,
    SpikeError,
    TensortapError,
    TensortapWarning,
    warn,
)
from tensortap._library import require_torch
from tensortap._modes import ModeLike
from tensortap._record.messenger import Messenger
from tensortap._record.options import HookOptions, parse_options, skips_updates
from tensortap._record.sources import Frontend

if TYPE_CHECKING:
    import torch
    from typing_extensions import Self, Unpack

    from tensortap._bucket.spool import Spool

# A hook goes on recording even if the user keeps no reference to it, and is closed at exit.
_open_hooks: set[Hook] = set()


class Hook:
    """Records models, and any values that you save, into a folder.

    `attach` is the short way to make one. Use `Hook` itself to record several models, or none.

    Args:
        out_dir: The folder of the run, which is created if it does not exist, or a URL that begins
            with s3://, gs:// or az://.
        **options: What to save and when, such as `save_interval`. docs/recording.md lists them.

    Example:
        >>> critic = nn.Linear(2, 1)
        >>> with tt.Hook("runs/two-models") as two:
        ...     two.register_module(model, "generator")
        ...     two.register_module(critic, "critic")
        ...     critic(model(x)).mean().backward()
    """

    def __init__(self, out_dir: check.PathLike, **options: Unpack[HookOptions]) -> None:
        self._open(out_dir, options)
        self._start()

    @classmethod
    def _with_models(
        cls, out_dir: check.PathLike, options: HookOptions, register: Callable[[Hook], None]
    ) -> Self:
        """Make a hook that leaves an earlier run untouched unless `register` succeeds."""
        hook = cls.__new__(cls)
        hook._open(out_dir, options)
        hook._start(register)
        return hook

    def _start(self, register: Callable[[Hook], None] = lambda _: None) -> None:
        try:
            register(self)
            self._recorder.start()
        except BaseException:
            self._hooks.remove()
            self._recorder.abandon()
            raise
        _open_hooks.add(self)

    def _open(self, out_dir: check.PathLike, options: HookOptions) -> None:
        folder = check.location("out_dir", out_dir)
        self._folder = folder.absolute()
        self._options = parse_options(options)
        self._messenger = Messenger(self._options)
        require_torch()
        import multiprocessing.util

        from tensortap import _capture
        from tensortap._record import distributed, manager, tensors

        weak_deliver = weakref.WeakMethod(self._deliver)

        def deliver() -> None:
            if method := weak_deliver():
                method()

        ranks = distributed.rank_and_world_size()
        self._is_in_with_block = False
        self._files = _files_of(folder, ranks[0], self._options)
        if self._files and self._options.get("overwrite"):
            _store.check_options(self._options)
            _close_hooks_left_open(self._files)
        with _spool_for(folder, self._options) as spool:
            self._recorder = _capture.Recorder(
                folder, self._options, *ranks, self._frontend(), deliver, spool
            )
        self._as_tensor = tensors.as_tensor
        self._hooks = manager.HookManager(self._recorder, deliver, self._options)
        self._collections: dict[str, Collection] = {}
        if multiprocessing.parent_process():  # A forked child ends without running atexit.
            multiprocessing.util.Finalize(None, _close_all, exitpriority=0)

    def register_module(self, module: torch.nn.Module, name: str | None = None) -> None:
        """Record a module and all modules within it.

        Args:
            module: The model. The first one that is registered decides where steps end.
            name: A name for the model, which also prefixes the names of its layers. Give one if two
                models have layers of the same name.

        Example:
            >>> hook.register_module(model, "generator")
            >>> model(x).sum().backward()  # Both passes are recorded.
        """
        self._hooks.add_model(module, check.optional_text("name", name), is_loss=False)

    def register_loss(self, module: torch.nn.Module) -> None:
        """Record the outputs of a module as losses, at every step.

        Args:
            module: The loss module.

        Example:
            >>> criterion = nn.MSELoss()
            >>> hook.register_loss(criterion)
            >>> loss = criterion(model(x), torch.zeros(16, 2))
        """
        self._hooks.add_model(module, None, is_loss=True)

    def register_optimizer(
        self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        """Let each TRAIN step last until the optimizer has stepped, over all its micro-batches.

        Args:
            optimizer: The optimizer. Its state and its updates can then be saved too.
            scaler: The GradScaler that steps it, if any. Gradients are saved without its factor.

        Example:
            >>> hook.register_optimizer(torch.optim.Adam(model.parameters()))
        """
        self._hooks.optimizers.add(optimizer, scaler)

    def set_mode(self, mode: ModeLike) -> None:
        """Set the mode of all later steps, whatever the model's `training` flag says.

        Args:
            mode: `tt.modes.TRAIN`, `EVAL` or `PREDICT`.

        Example:
            >>> hook.set_mode(tt.modes.PREDICT)
        """
        self._recorder.set_mode(as_mode(mode).value)
        self._deliver()

    def step(self) -> None:
        """End the open step. You need this only with `auto_step=False`, or without a model.

        Example:
            >>> hook.save_scalar("reward", 0.5)
            >>> hook.step()
        """
        self._recorder.step()
        self._deliver()

    def save_tensor(
        self, name: str, value: object, collections: str | Iterable[str] = "default"
    ) -> None:
        """Save all elements of a value as they are now, even at a step that is not scheduled.

        Args:
            name: The name to read it back under.
            value: A tensor, an array, a number, or a nested list of numbers.
            collections: The collection or collections that it joins.

        Example:
            >>> hook.save_tensor("batch", x)
        """
        name = check.text("name", name)
        names = check.texts("collections", collections)
        self._recorder.save_tensor(name, self._as_tensor(name, value), names)
        self._deliver()

    def save_scalar(self, name: str, value: object) -> None:
        """Save one number, even at a step that is not scheduled.

        Args:
            name: The name to read it back under. If it has the word "loss", the value is a loss.
            value: A number, or a tensor of one element. A tensor on a GPU causes no wait.

        Example:
            >>> hook.save_scalar("loss", model(x).square().mean())
        """
        name = check.text("name", name)
        self._recorder.save_scalar(name, self._as_tensor(name, value))
        self._deliver()

    def observe(self, name: str, value: object) -> None:
        """Record a value like a layer's output: only at the scheduled steps, and as reductions.

        Args:
            name: The name to read it back under. The value joins the collection "default".
            value: A tensor, an array, a number, or a nested list of numbers.

        Example:
            >>> hook.observe("router/load", torch.bincount(x.argmax(dim=1)))
        """
        name = check.text("name", name)
        self._recorder.observe(name, self._as_tensor(name, value))
        self._deliver()

    def report_incident(self, message: str) -> None:
        """Make an incident of the step in progress, or else of the last one.

        The run gets the watch's kept steps, as for a NaN. With `snapshot=True` it also gets a
        snapshot, if you call this before the optimizer steps.

        Args:
            message: What has happened. It becomes the message of the finding.

        Example:
            >>> hook.report_incident("the reward has collapsed")
        """
        self._recorder.report_incident(check.text("message", message))
        self._deliver()

    def get_collection(self, name: str) -> Collection:
        """Return a collection, whose settings you can then assign to.

        Args:
            name: The collection's name. The collection is created if it is new.

        Example:
            >>> hook.get_collection("gradients").save_config = tt.SaveConfig(save_interval=10)
        """
        if check.text("name", name) not in self._collections:
            self._keep_collection(Collection(name, self._recorder.collection_patterns(name)))
        return self._collections[name]

    def add_collection(self, collection: Collection) -> None:
        """Save a collection from the next step on.

        Args:
            collection: The collection. It replaces any of the same name.

        Example:
            >>> hook.add_collection(tt.Collection("attention", include_regex="attn"))
        """
        if not isinstance(collection, Collection):
            check.refuse("collection", "a tensortap.Collection", collection)
        self._send_collection(collection, enable=True)
        self._keep_collection(collection)

    def flush(self) -> bool:
        """Wait until every ended step is in the files. Return False if recording has stopped.

        If the run goes to a bucket, it waits for the upload, and returns False if that fails.

        Example:
            >>> hook.flush()
            True
        """
        written = self._recorder.flush(False)
        self._deliver()
        return written

    def close(self) -> None:
        """End the step, write everything and remove every hook. A `with` block does this for you.

        Raises:
            TensortapError: If recording had stopped because of a fault.
        """
        other_error_in_flight = sys.exc_info()[0] is not None
        _open_hooks.discard(self)
        self._hooks.remove()
        while self._collections:
            self._collections.popitem()[1]._listeners.remove(self._send_collection)
        try:
            self._recorder.close()
        except TensortapError:
            if not other_error_in_flight:
                raise
        finally:
            self._deliver()

    def __enter__(self) -> Self:
        self._is_in_with_block = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A model that keeps its hook as an attribute can still be copied."""
        return self

    def _frontend(self) -> Frontend:
        from tensortap._record import call_arguments, distributed, tensors, torch_internals

        return Frontend(
            tensors.flatten,
            distributed.find_shard,
            call_arguments.describe,
            torch_internals.loss_of_running_backward,
        )

    def _keep_collection(self, collection: Collection) -> None:
        if replaced := self._collections.get(collection.name):
            replaced._listeners.remove(self._send_collection)
        self._collections[collection.name] = collection
        collection._listeners.append(self._send_collection)

    def _send_collection(self, collection: Collection, enable: bool = False) -> None:
        self._recorder.set_collection(collection, enable)
        self._hooks.update()

    def _deliver(self) -> None:
        """Pass on the recorder's warnings, metrics and alarms. It follows each call of that."""
        self._messenger.deliver(self._recorder, self._hooks.prepare_next_calls)


def _files_of(folder: check.Location, rank: int | None, options: dict[str, Any]) -> str | None:
    """A text that is the same for hooks that would write the same files."""
    place = folder.resolve() if isinstance(folder, Path) else folder
    worker = _store.launched_rank() if rank is None else rank
    return None if options.get("dry_run") else f"{os.getpid()} {worker} {place}"


def _close_hooks_left_open(files: str) -> None:
    """Close what an earlier run of a notebook's cell left open, but no hook in a `with` block."""
    for hook in list(_open_hooks):
        if hook._files == files and not hook._is_in_with_block:
            # What is wrong with a run that is about to be replaced no longer matters.
            with warnings.catch_warnings(), contextlib.suppress(TensortapError):
                warnings.simplefilter("ignore", TensortapWarning)
                hook.close()


def _spool_for(
    folder: check.Location, options: dict[str, Any]
) -> contextlib.AbstractContextManager[Spool | None]:
    if isinstance(folder, Path):
        return contextlib.nullcontext()
    from tensortap._bucket.spool import Spool

    return Spool(
        folder, options.get("overwrite", False) and options.get("resume_from_step") is None
    )


def attach(
    model: torch.nn.Module,
    out_dir: check.PathLike,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    scaler: torch.amp.GradScaler | None = None,
    **options: Unpack[HookOptions],
) -> Hook:
    """Start recording a model.

    Args:
        model: The model. All modules within it are recorded.
        out_dir: The folder of the run, which is created if it does not exist, or a URL that begins
            with s3://, gs:// or az://.
        optimizer: With it, a step lasts until the optimizer has stepped, over all micro-batches.
        scaler: The GradScaler that steps the optimizer, if any.
        **options: What to save and when, such as `save_interval`. docs/recording.md lists them.

    Example:
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with tt.attach(model, "runs/first", optimizer=optimizer):
        ...     model(x).square().mean().backward()
        ...     optimizer.step()
    """
    require_torch()
    from tensortap._record import manager, optimizer_hooks

    # The arguments are checked first, so that a wrong one does not even create the folder.
    manager.check_module("model", model)
    if optimizer is not None:
        optimizer_hooks.check_optimizer(optimizer, scaler)
    elif scaler is not None:
        raise ArgumentError("scaler needs the optimizer that it steps. Pass optimizer too.")
    elif skips_updates(options):
        raise ArgumentError('"skip" needs the optimizer whose update to skip. Pass optimizer too.')

    def register(hook: Hook) -> None:
        hook.register_module(model)
        if optimizer is not None:
            hook.register_optimizer(optimizer, scaler)

    return Hook._with_models(out_dir, options, register)


@atexit.register
def _close_all() -> None:
    for hook in list(_open_hooks):
        with warnings.catch_warnings():
            is_local = isinstance(hook._folder, Path) and not hook._options.get("dry_run")
            if is_local and not os.path.exists(hook._folder):
                warnings.simplefilter("ignore", TensortapWarning)  # A temporary folder is gone.
            try:
                hook.close()
            except (ArgumentError, SpikeError) as error:
                warn(str(error))
            except TensortapError:
                pass  # The user has had a warning of it.
