"""Groups of tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tensortap.smdebug._checks import flat_texts
from tensortap.smdebug.core._json_form import JsonForm, as_dict
from tensortap.smdebug.core.reduction_config import ReductionConfig, as_reduction_config
from tensortap.smdebug.core.save_config import SaveConfig, SaveConfigLike, as_save_config

if TYPE_CHECKING:
    import torch
    from typing_extensions import Self

__all__ = ["Collection", "CollectionKeys"]


class CollectionKeys:
    """The names of smdebug's collections. Its PyTorch hook fills only the first six by itself.

    Example:
        >>> CollectionKeys.WEIGHTS
        'weights'
    """

    WEIGHTS = "weights"
    BIASES = "biases"
    GRADIENTS = "gradients"
    LOSSES = "losses"
    DEFAULT = "default"
    ALL = "all"
    INPUTS = "inputs"
    OUTPUTS = "outputs"
    LAYERS = "layers"
    METRICS = "metrics"
    SM_METRICS = "sm_metrics"
    OPTIMIZER_VARIABLES = "optimizer_variables"
    TENSORFLOW_SUMMARIES = "tensorflow_summaries"
    HYPERPARAMETERS = "hyperparameters"
    PREDICTIONS = "predictions"
    LABELS = "labels"
    FEATURE_IMPORTANCE = "feature_importance"
    AVERAGE_SHAP = "average_shap"
    FULL_SHAP = "full_shap"
    TREES = "trees"


BUILT_IN_PATTERNS = {
    CollectionKeys.WEIGHTS: "^(?!gradient).*weight",
    CollectionKeys.BIASES: "^(?!gradient).*bias",
    CollectionKeys.GRADIENTS: "^gradient",
    CollectionKeys.LOSSES: "[Ll]oss_(?!input).*output",
    CollectionKeys.DEFAULT: None,
    CollectionKeys.ALL: None,
}

_SETTINGS: dict[str, Callable[[Any], object]] = {
    "include_regex": lambda given: flat_texts("include_regex", given or []),
    "tensor_names": lambda given: set(flat_texts("tensor_names", given or [])),
    "reduction_config": as_reduction_config,
    "save_config": as_save_config,
    "save_histogram": bool,
}


class Collection(JsonForm):
    """A named group of tensors, whose settings override those of the hook.

    Args:
        name: The collection's name.
        include_regex: One pattern or several. A tensor belongs if its name contains a match.
        tensor_names: The exact names of further members.
        reduction_config, save_config: What to save and when. By default, as the hook does.
        save_histogram: Also save histograms, if the hook writes to TensorBoard.

    Example:
        >>> layers = Collection("layers", "relu_output")
        >>> layers.include("conv_output")
        >>> layers.add_module_tensors(model.fc, inputs=True)
        >>> layers.add_tensor_name("Net_fc.weight")
        >>> layers.has_tensor_name("Net_fc.weight")
        True
    """

    include_regex: list[str]
    tensor_names: set[str]
    reduction_config: ReductionConfig | None
    save_config: SaveConfig | None
    save_histogram: bool

    def __init__(
        self,
        name: str,
        include_regex: str | Iterable[str] | None = None,
        tensor_names: Iterable[str] | None = None,
        reduction_config: ReductionConfig | None = None,
        save_config: SaveConfigLike | None = None,
        save_histogram: bool = True,
    ) -> None:
        self._listeners: list[weakref.WeakMethod[Callable[[Collection], None]]] = []
        self._modules: list[tuple[weakref.ref[torch.nn.Module], list[str]]] = []
        self.name = name
        given = include_regex, tensor_names, reduction_config, save_config, save_histogram
        for setting, value in zip(_SETTINGS, given, strict=True):
            setattr(self, setting, value)

    def __setattr__(self, name: str, value: object) -> None:
        if name not in _SETTINGS:
            return super().__setattr__(name, value)
        before = vars(self).get(name)
        super().__setattr__(name, _SETTINGS[name](value))
        try:
            self._notify_listeners()
        except Exception:
            super().__setattr__(name, before)
            raise

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the listeners and modules, so that a copy belongs to no hook."""
        return vars(self) | {"_listeners": [], "_modules": []}

    def __hash__(self) -> int:
        return hash(self.name)

    def include(self, t: str | Iterable[str]) -> None:
        """Add the tensors that match a pattern.

        Args:
            t: One pattern, or several.
        """
        self.include_regex = [*self.include_regex, *flat_texts("the regex to include", t)]

    def add_tensor_name(self, tname: str) -> None:
        """Add a tensor to `tensor_names`.

        Args:
            tname: The tensor's exact name.
        """
        self.tensor_names = self.tensor_names | {tname}

    def remove_tensor_name(self, tname: str) -> None:
        """Remove a tensor from `tensor_names`.

        Args:
            tname: The tensor's exact name.
        """
        self.tensor_names = self.tensor_names - {tname}

    def has_tensor_name(self, tname: str) -> bool:
        """Return whether a tensor is in `tensor_names`.

        Args:
            tname: The tensor's exact name.
        """
        return tname in self.tensor_names

    def add_module_tensors(
        self, module: torch.nn.Module, inputs: bool = False, outputs: bool = True
    ) -> None:
        """Add the inputs or outputs of a module.

        Args:
            module: A module that is registered with the hook, or will be.
            inputs, outputs: Which of its tensors to add.
        """
        suffixes = ["_input_"] * bool(inputs) + ["_output_"] * bool(outputs)
        self._modules.append((weakref.ref(module), suffixes))
        self._notify_listeners()

    def to_json_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "include_regex": self.include_regex,
            "tensor_names": sorted(self.tensor_names),
            "reduction_config": self.reduction_config and self.reduction_config.to_json_dict(),
            "save_config": self.save_config and self.save_config.to_json_dict(),
            "save_histogram": self.save_histogram,
        }

    @classmethod
    def from_dict(cls, params: Mapping[str, Any]) -> Self:
        return cls(
            as_dict("params", params).get("name", ""),
            params.get("include_regex"),
            params.get("tensor_names"),
            ReductionConfig.from_dict(params.get("reduction_config")),
            params.get("save_config"),
            params.get("save_histogram", True),
        )

    def _notify_listeners(self) -> None:
        for weak in self._listeners:
            if listener := weak():
                listener(self)


def built_in_collections() -> dict[str, Collection]:
    return {name: Collection(name, pattern) for name, pattern in BUILT_IN_PATTERNS.items()}
