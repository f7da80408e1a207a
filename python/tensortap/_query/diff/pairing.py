"""Which tensors and steps of two runs belong together."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensortap import _arguments as check
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial

_OF_A_CALL = ("input", "output", "activation_gradient")


@dataclass(frozen=True)
class Pair:
    a: Tensor
    b: Tensor
    worker_a: str
    worker_b: str


@dataclass(frozen=True)
class Pairing:
    pairs: list[Pair]
    only_in_a: list[Tensor]
    only_in_b: list[Tensor]


@dataclass(frozen=True)
class Rows:
    """The steps at which both tensors of a pair were saved, as the first run ran them."""

    worker: str
    mode: NDArray[np.int64]
    step: NDArray[np.int64]
    global_step: NDArray[np.int64]
    a: dict[str, NDArray[np.float64]]
    """The reductions, and "numel"."""
    b: dict[str, NDArray[np.float64]]

    def place(self, row: int) -> tuple[modes, int, str]:
        return modes(int(self.mode[row])), int(self.step[row]), self.worker


def as_trial(name: str, run: Trial | check.PathLike) -> Trial:
    if not isinstance(run, Trial | str | os.PathLike):
        check.refuse(name, "a Trial or the path of a run", run)
    return run if isinstance(run, Trial) else Trial(run)


def pair_tensors(a: Trial, b: Trial) -> Pairing:
    """By layer, call, kind and key; what is left, without the key, and without the root's class."""
    tensors = [a.tensor(name) for name in a.tensor_names()]
    left, right = tensors, [b.tensor(name) for name in b.tensor_names()]
    partners: dict[Tensor, Tensor] = {}
    for role in (_exact_role, _role_without_key, _role_without_root):
        sides: dict[Hashable, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for side, unmatched in enumerate((left, right)):
            for tensor in unmatched:
                sides[role(tensor)][side].append(tensor)
        for ours, theirs in sides.values():
            if len(ours) == len(theirs) or role is _exact_role:
                partners.update(zip(ours, theirs, strict=False))
        taken = set(partners.values())
        left = [tensor for tensor in left if tensor not in partners]
        right = [tensor for tensor in right if tensor not in taken]

    workers = [(name, name) for name in a.workers() if name in b.workers()]
    workers = workers or [(a.workers()[0], b.workers()[0])]
    pairs = [Pair(t, partners[t], *names) for names in workers for t in tensors if t in partners]
    return Pairing(pairs, left, right)


def _exact_role(tensor: Tensor) -> Hashable:
    if tensor.layer is None:
        return tensor.name
    return tensor.layer, tensor.call, tensor.kind, tensor._key


def _role_without_key(tensor: Tensor) -> Hashable:
    """A port may return a tuple where the original returns a dict."""
    if tensor.kind not in _OF_A_CALL:
        return _exact_role(tensor)
    return tensor.layer, tensor.call, tensor.kind, tensor._key.partition("_")[0]


def _role_without_root(tensor: Tensor) -> Hashable:
    """A root is named after its class, which a port may call something else."""
    if tensor.layer is None or tensor.layer != tensor.layer_class:
        return _exact_role(tensor)
    key = tensor._key.partition("_")[0] if tensor.kind in _OF_A_CALL else tensor._key
    return None, tensor.call, tensor.kind, key, "losses" in tensor._collections


def shared_rows(pair: Pair) -> Rows:
    a = pair.a._columns(modes.GLOBAL, pair.worker_a)
    b = pair.b._columns(modes.GLOBAL, pair.worker_b)
    keys_a, keys_b = (side["step"] * len(modes) + side["mode"] for side in (a, b))
    _, in_a, in_b = np.intersect1d(keys_a, keys_b, return_indices=True)
    order = np.argsort(in_a)
    in_a, in_b = in_a[order], in_b[order]
    numbers = (
        {"numel": side["numel"][kept].astype(np.float64)}
        | {name: column[kept] for name, column in side["reductions"].items()}
        for side, kept in ((a, in_a), (b, in_b))
    )
    return Rows(pair.worker_a, a["mode"][in_a], a["step"][in_a], a["global_step"][in_a], *numbers)
