"""Tells trained weights from freshly drawn ones.

A pretrained model has large weights, huge activations and idle units, and works well with them. So
the rules judge it by how it changes, and not by how it starts.
"""

from __future__ import annotations

import numpy as np

from tensortap.rules._base import Inventory

# Of n Gaussian numbers, the largest lies about sqrt(2 ln 2n) deviations out, and rarely this much
# further. Training makes outliers that do.
_MARGIN = 1.2
_FEWEST_ELEMENTS = 256
_LEAST_SHARE = 0.25


def trained_weights(inventory: Inventory) -> set[str]:
    """Return the weights that look trained at their first saved step, if enough of them do."""
    return inventory.keep("trained weights", lambda: _find_trained(inventory))


def is_pretrained(inventory: Inventory) -> bool:
    return bool(trained_weights(inventory))


def _find_trained(inventory: Inventory) -> set[str]:
    weights, mode = inventory.of_kind("parameter"), inventory.training_mode
    if not weights or not (steps := weights[0].steps(mode)):
        return set()
    table = inventory.query([one.name for one in weights], mode).table(steps[0], steps[0])
    table._load(["min", "max", "mean", "std", "numel"])
    low, high, mean, std, count = (
        table[name].ravel() for name in ("min", "max", "mean", "std", "numel")
    )
    with np.errstate(all="ignore"):
        is_varied = (count >= _FEWEST_ELEMENTS) & (std > 0)
        furthest = np.maximum(high - mean, mean - low) / std
        is_trained = is_varied & (furthest > np.sqrt(2 * np.log(2 * count)) + _MARGIN)
    if count[is_trained].sum() <= _LEAST_SHARE * count[is_varied].sum():
        return set()
    return {weights[row].name for row in np.flatnonzero(is_trained).tolist()}
