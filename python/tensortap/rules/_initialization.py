"""The rule for weights that start too large, too small or all equal."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from tensortap._finding import Finding
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._text import printable
from tensortap.rules._base import BuiltInRule, Inventory, MissingDataError
from tensortap.rules._pretrained import trained_weights

_DENSE = ("linear", "nondynamicallyquantizablelinear", "dense", "conv1d", "conv2d", "conv3d")
_DENSE_NAME = re.compile(r"(^|\.)(fc|linear|dense|conv)_?\d*$")
_ACTIVATIONS = ("ReLU", "LeakyReLU", "GELU", "SiLU", "ELU", "Tanh", "relu", "tanh")
_ADVICE = "Use the layer's default initialisation, or nn.init.kaiming_normal_."


@dataclass(frozen=True, kw_only=True)
class PoorWeightInitialization(BuiltInRule):
    """Finds linear and convolution weights that are all equal, too large or too small at step 0.

    A layer's gain is the standard deviation of its weights times the square root of its fan-in.
    In a pretrained model, it checks only the layers that are new.

    Args:
        min_gain: Gains below this are a fault if over two thirds of the layers have one.
        max_gain: A gain above this is a fault.
        variance_ratio: The most that the activations' variance may grow or shrink with depth.

    Example:
        >>> findings = trial.check(tt.rules.PoorWeightInitialization(max_gain=3))
    """

    min_gain: float = 0.02
    max_gain: float = 5.0
    variance_ratio: float = 1e5

    def _check(self, inventory: Inventory) -> list[Finding]:
        return inventory.keep(self, lambda: self._check_first_step(inventory))

    def _check_first_step(self, inventory: Inventory) -> list[Finding]:
        mode = inventory.training_mode
        tensors = inventory.tensors
        weights = _summaries(
            [t for t in tensors if t.kind == "parameter" and t._key in ("weight", "kernel")],
            inventory,
        )
        outputs = _summaries([t for t in tensors if t.kind in ("output", "activation")], inventory)
        if not weights and not outputs:
            raise MissingDataError(
                f"{self.name} needs the mean and std of the weights or the outputs at train step 0."
                " The default recording has them."
            )
        dense = {t: numbers for t, numbers in weights.items() if _is_dense(t, mode)}
        trained = trained_weights(inventory)
        found = self._check_weights(dense, trained, mode)
        return found if found or trained else self._check_depth(outputs, mode)

    def _check_weights(
        self, weights: dict[Tensor, dict[str, float]], trained: set[str], mode: modes
    ) -> list[Finding]:
        fan_in = {t: _fan_in(t, mode) for t in weights}
        gains = {t: numbers["std"] * math.sqrt(fan_in[t]) for t, numbers in weights.items()}
        # Not every trained weight can be told from a new one, but none stands far above the rest.
        max_gain = max([self.max_gain, *(3 * gains[t] for t in weights if t.name in trained)])
        # Heads, adapters and the ends of residual branches start small or at zero on purpose.
        most_are_small = (
            sum(gain < self.min_gain for gain in gains.values()) > len(gains) * 2 / 3
            and not trained
        )
        findings = []
        for tensor, numbers in weights.items():
            gain, mean, std = gains[tensor], numbers["mean"], numbers["std"]
            is_small = gain < self.min_gain and most_are_small
            if std <= 1e-6 * abs(mean) and (mean != 0 or is_small):
                if len(weights) == 1 or math.prod(tensor.shape(0, mode)) == fan_in[tensor]:
                    continue  # One unit, or one layer, has no symmetry to break.
                fault = f"with all values equal to {mean:.3g}, so its units all learn the same"
            elif gain > max_gain or (is_small and len(weights) > 1):
                fault = (
                    f"too {'small' if is_small else 'large'}: a deviation of {std:.3g} over"
                    f" {fan_in[tensor]} inputs multiplies the signal by {gain:.3g}, not by about 1"
                )
            else:
                continue
            when = f"{mode.name.lower()} step 0"
            message = f"{printable(tensor.name)} starts, at {when}, {fault}. {_ADVICE}"
            findings.append(self.finding(tensor, 0, message, mode=mode))
        return findings

    def _check_depth(self, outputs: dict[Tensor, dict[str, float]], mode: modes) -> list[Finding]:
        """Compare each activation with the first activation of the same class."""
        firsts: dict[str | None, Tensor] = {}
        for tensor, numbers in outputs.items():
            function = (
                tensor.layer_class if tensor.kind == "output" else tensor._key.partition("_")[0]
            )
            if function not in _ACTIVATIONS or numbers["std"] == 0:
                continue
            first = firsts.setdefault(function, tensor)
            before, after = outputs[first]["std"], numbers["std"]
            if max(after / before, before / after) > math.sqrt(self.variance_ratio):
                message = (
                    f"at {mode.name.lower()} step 0, the signal"
                    f" {'grows' if after > before else 'fades'} with"
                    f" depth: its deviation is {before:.3g} in {printable(first.name)} and"
                    f" {after:.3g} in {printable(tensor.name)}. Initialise with"
                    " nn.init.kaiming_normal_, or add normalisation."
                )
                return [self.finding(tensor, 0, message, mode=mode)]
        return []


def _fan_in(weight: Tensor, mode: modes) -> int:
    """Keras and Hugging Face's Conv1D have the outputs last. Torch and MXNet have them first."""
    shape = weight.shape(0, mode)
    has_outputs_last = weight._key == "kernel" or (
        weight.layer_class == "Conv1D" and len(shape) == 2
    )
    return math.prod(shape[:-1] if has_outputs_last else shape[1:])


def _is_dense(weight: Tensor, mode: modes) -> bool:
    if weight.layer_class is not None:
        return weight.layer_class.lower() in _DENSE
    # A run of smdebug has no layer classes, so go by the layer's name.
    shape = weight._describe(0, mode, None).shape or ()
    return len(shape) > 1 and _DENSE_NAME.search(weight.layer or "") is not None


def _summaries(tensors: list[Tensor], inventory: Inventory) -> dict[Tensor, dict[str, float]]:
    """Return the mean and the std at step 0 of the tensors for which both are finite."""
    query = inventory.query([tensor.name for tensor in tensors], inventory.training_mode)
    table = query.table(0, 0)._load(["mean", "std"])
    means, stds = (table[name].ravel().tolist() for name in ("mean", "std"))
    return {
        tensor: {"mean": mean, "std": std}
        for tensor, mean, std in zip(tensors, means, stds, strict=False)
        if math.isfinite(mean) and math.isfinite(std)
    }
