"""smdebug's Hook. It holds the settings in smdebug's form, and passes them to the recorder."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from tensortap import _arguments as check
from tensortap import _store
from tensortap._errors import warn
from tensortap.smdebug import _values
from tensortap.smdebug._checks import NO_PROFILER, core_mode, flat_texts, run_location, translated
from tensortap.smdebug._recording import open_recording
from tensortap.smdebug.core.collection import Collection, CollectionKeys
from tensortap.smdebug.core.json_config import read_config
from tensortap.smdebug.core.modes import ModeKeys
from tensortap.smdebug.core.reduction_config import ReductionConfig, as_reduction_config
from tensortap.smdebug.core.save_config import SaveConfig, SaveConfigLike, as_save_config
from tensortap.smdebug.exceptions import (
    SMDebugNotImplementedError,
    SMDebugTypeError,
    SMDebugValueError,
)
from tensortap.smdebug.pytorch._selection import Selection

if TYPE_CHECKING:
    import torch
    from typing_extensions import Self

    from tensortap.smdebug.pytorch._modules import BeforeCall

__all__ = ["Hook"]

_IGNORED_VARIABLES = {
    "SMPROFILER_CONFIG_PATH": NO_PROFILER,
    "CHECKPOINT_CONFIG_FILE_PATH": "Steps count from 0 again. Give each attempt its own out_dir.",
}


class Hook:
    """Records the registered modules, with smdebug's names, steps and defaults.

    Args:
        out_dir: The folder of the run.
        export_tensorboard: Also write TensorBoard events.
        tensorboard_dir: The folder for those events.
        dry_run: Write nothing.
        reduction_config: What to save of each tensor. By default it is the raw value.
        save_config: At which steps to save. By default it is every 500th.
        include_regex: Patterns for the names of further tensors to save.
        include_collections: The collections to save, besides the losses.
        save_all: Save every tensor.
        include_workers: "one" for only the first rank to write, or "all".

    Example:
        >>> hook = smd.Hook("runs/smd", include_collections=["weights", "gradients"])
        >>> hook.register_module(model)
        >>> hook.register_loss(nn.MSELoss())
        >>> hook.close()
    """

    _current: ClassVar[Hook | None] = None

    def __init__(
        self,
        out_dir: check.PathLike | None = None,
        export_tensorboard: bool = False,
        tensorboard_dir: check.PathLike | None = None,
        dry_run: bool = False,
        reduction_config: ReductionConfig | None = None,
        save_config: SaveConfigLike | None = None,
        include_regex: Iterable[str] | None = None,
        include_collections: Iterable[str] | None = None,
        save_all: bool = False,
        include_workers: str = "one",
    ) -> None:
        if out_dir is None:
            raise SMDebugValueError("out_dir is required. Name the folder to record to.")
        self.out_dir = run_location("out_dir", out_dir)
        if export_tensorboard and not tensorboard_dir:
            is_local = not isinstance(
                self.out_dir, check.Url
            )  # Else the recorder asks for a folder.
            tensorboard_dir = os.path.join(self.out_dir, "tensorboard") if is_local else None
        self.tensorboard_dir = (
            run_location("tensorboard_dir", tensorboard_dir) if tensorboard_dir else None
        )
        self.dry_run, self.save_all, self.mode = bool(dry_run), bool(save_all), ModeKeys.GLOBAL
        raw = ReductionConfig(save_raw_tensor=True)
        self.reduction_config = as_reduction_config(reduction_config) or raw
        self.save_config = as_save_config(save_config) or SaveConfig()
        self.include_regex = include_regex
        included = flat_texts("include_collections", include_collections or [])
        patterns = {
            CollectionKeys.DEFAULT: include_regex,
            CollectionKeys.ALL: ".*" if save_all else None,
            CollectionKeys.LOSSES: (),
        }
        included += [name for name, pattern in patterns.items() if pattern is not None]
        self.include_collections = list(dict.fromkeys(included))

        # Check the settings first, because opening the folder may move an earlier run aside.
        self._selection = Selection(self)
        for name, pattern in patterns.items():
            self.get_collection(name).include(pattern or ())
        with translated():
            self._recording = self._selection.recording = open_recording(
                self.out_dir,
                tensorboard_dir=self.tensorboard_dir,
                dry_run=self.dry_run,
                include_workers="all" if include_workers == "all" else "one",
            )
        self._selection.send_all()
        self._first_calls: list[BeforeCall] = []
        for variable, remedy in _IGNORED_VARIABLES.items():
            if os.environ.get(variable):
                warn(f"{variable} is ignored. {remedy}")
        Hook._current = self

    @classmethod
    def create_from_json_file(cls, json_file_path: check.PathLike | None = None) -> Self:
        """Make a hook from a JSON config.

        Args:
            json_file_path: The file. By default it is the one that SMDEBUG_CONFIG_FILE_PATH names.
        """
        arguments, collections = read_config(json_file_path)
        hook = cls(**arguments)
        for listed in collections:
            listed.include_regex[:0] = hook.get_collection(listed.name).include_regex
            hook.add_collection(listed)
        return hook

    def register_module(self, module: torch.nn.Module) -> None:
        """Record a model and all its layers.

        Args:
            module: The model. Each call of it begins a step.
        """
        self._register(module, is_loss=False)

    def register_hook(self, module: torch.nn.Module) -> None:
        """The same as `register_module`."""
        self.register_module(module)

    def register_loss(self, loss_module: torch.nn.Module) -> None:
        """Record a loss. Its calls do not begin a step.

        Args:
            loss_module: The module that computes the loss.
        """
        self._register(loss_module, is_loss=True)

    def set_mode(self, mode: ModeKeys) -> None:
        """Set the mode of the steps that begin from now on."""
        chosen = core_mode(mode)
        if self._recording.is_open():
            self._recording.set_mode(chosen)
        self.mode = mode

    def record_tensor_value(self, tensor_name: str, tensor_value: torch.Tensor) -> None:
        """Save a tensor if it belongs to a collection that is scheduled for this step.

        Args:
            tensor_name: The tensor is named `<tensor_name>_output_<i>`, like a layer's output.
            tensor_value: The tensor.
        """
        import torch

        with translated():
            if not isinstance(tensor_value, torch.Tensor):
                check.refuse("tensor_value", "a torch.Tensor", tensor_value)
            self._recording.save_if_selected(check.text("tensor_name", tensor_name), tensor_value)

    def save_tensor(
        self,
        tensor_name: str,
        tensor_value: object,
        collections_to_write: str | Iterable[str] = CollectionKeys.DEFAULT,
    ) -> None:
        """Save a raw value, even if this step is not scheduled.

        Args:
            tensor_name, tensor_value: The name, and a tensor, array, number, string or list.
            collections_to_write: The collection or collections in which to list it.
        """
        names = flat_texts("collections_to_write", collections_to_write)
        if _values.is_text(tensor_value):
            value: object = _values.from_text(tensor_value)
            marks = [_values.TEXT_COLLECTION]
        else:
            value, marks = _values.with_dimension(tensor_value), []
        with translated():
            self._recording.save_tensor(tensor_name, value, names + marks)
        for name in names:
            self.get_collection(name).tensor_names.add(tensor_name)

    def save_scalar(
        self, name: str, value: object, sm_metric: bool = False, timestamp: float | None = None
    ) -> None:
        """Save a number as `scalar/<name>`, even if this step is not scheduled.

        Args:
            name, value: The name, and a number or a tensor with one element.
            sm_metric, timestamp: Accepted as in smdebug, and ignored.
        """
        with translated():
            tensor = self._recording._as_tensor(name, _values.with_dimension(value))
            if tensor.numel() != 1:
                raise SMDebugTypeError(
                    f"save_scalar takes one element, and {name!r} has {tensor.numel()}. Reduce it "
                    "first, or use save_tensor."
                )
            self._recording.save_scalar(name, tensor)
        if sm_metric:
            warn("sm_metric is ignored: the scalar is saved, but nothing is sent to SageMaker.")

    def record_trace_events(self, *args: object, **kwargs: object) -> NoReturn:
        raise SMDebugNotImplementedError(NO_PROFILER)

    def get_collection(self, name: str, create: bool = True) -> Collection:
        """Return a collection, so that you can change its settings.

        Args:
            name: The collection's name.
            create: Create the collection if it is new. Otherwise a new name is an error.
        """
        if name not in self._selection.collections:
            if not create:
                raise SMDebugValueError(f"there is no collection {name!r}. Pass create=True.")
            self.add_collection(Collection(name))
        return self._selection.collections[name]

    def get_collections(self) -> dict[str, Collection]:
        """Return all collections by name, including those that are not saved."""
        return self._selection.collections

    def add_collection(self, collection: Collection) -> None:
        """Add a collection. It is saved if `include_collections` names it, or with `save_all`."""
        if not isinstance(collection, Collection):
            raise SMDebugTypeError(
                f"collection must be a Collection of tensortap.smdebug, not {collection!r:.80}."
            )
        self._selection.add(collection)

    def close(self) -> None:
        """End the step and the run, and remove the hooks. It also runs at exit."""
        self._stop_awaiting_calls()
        if not self._recording.is_open():
            return
        with translated():
            self._recording.close()
        for name in self.include_collections:
            if name not in self._selection.collections:
                hint = _store.suggestion(name, [*self._selection.collections])
                warn(f"include_collections names {name!r}, which never became a collection.{hint}")

    _cleanup = close

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, so that a model that has its hook as an attribute can be pickled."""
        return type(None), ()

    def _register(self, module: torch.nn.Module, is_loss: bool) -> None:
        from tensortap.smdebug.pytorch import _modules

        with translated():
            if is_loss:
                self._recording.register_loss(module)
            else:
                self._recording.register_module(module, _modules.wrapper_name(module))
        for layer, name in _modules.layer_names(module):
            self._selection.layer_names.setdefault(layer, name)
        if self._selection.fixed is None and not is_loss:
            self._first_calls.append(_modules.BeforeCall(module, self._before_first_step))
        self._selection.send_all()

    def _before_first_step(self) -> None:
        self._selection.fix()
        self._stop_awaiting_calls()

    def _stop_awaiting_calls(self) -> None:
        while self._first_calls:
            self._first_calls.pop().remove()
