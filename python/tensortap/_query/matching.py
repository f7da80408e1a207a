"""Finds each tensor's counterpart in another run, whose modules may have other names."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from tensortap import _arguments as check
from tensortap._errors import ArgumentError, DamagedValueError
from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial

Names = Mapping[str, str] | Callable[[str], str | None] | str | None
Partners = dict[Tensor, Tensor]

_KINDS_OF_A_CALL = ("input", "output", "activation_gradient")
_OF_ANOTHER_TENSOR = {
    "gradient": "gradient/",
    "activation_gradient": "gradient/",
    "update": "update/",
}


def match(left: list[Tensor], right: list[Tensor], a: Trial, b: Trial, names: Names) -> Partners:
    """`left` and `right` are the tensors of `a` and `b`. `compare` describes `names`."""
    if names is None:
        return _by_role(left, right, lambda layer: layer)
    if isinstance(names, str):
        if names != "order":
            raise ArgumentError(f'names must be a dict, a function or "order", not {names!r}.')
        partners = _by_order(left, right, a, b)
        return _complete(partners, left, right, lambda _: None)
    if isinstance(names, Mapping):
        rename = _renamer(names, left, right)
    elif callable(names):
        rename = names
    else:
        check.refuse("names", 'a dict, a function or "order"', names)

    def renamed(name: str) -> str:
        with contextlib.suppress(KeyError):
            return check.optional_text("the result of names", rename(name)) or name
        return name

    by_name = {one.name: one for one in right}
    named = ((one, renamed(one.name)) for one in left if one.kind not in _OF_ANOTHER_TENSOR)
    partners = {one: by_name[new] for one, new in named if new != one.name and new in by_name}
    return _complete(partners, left, right, renamed)


def _renamer(
    names: Mapping[str, str], left: list[Tensor], right: list[Tensor]
) -> Callable[[str], str | None]:
    for which, tensors, given in (("first", left, names), ("second", right, names.values())):
        known = {start for one in tensors for start in _starts(one.layer or "")}
        known |= {"", *(one.name for one in tensors)}
        if unknown := [name for name in given if name not in known]:
            raise ArgumentError(
                f"names has {unknown[0]!r}, which is no module and no tensor of the {which} run."
                " Its keys belong to the first run, and its values to the second."
            )

    def rename(name: str) -> str | None:
        start = next((one for one in _starts(name) if one in names), None)
        if start is None:
            return f"{names['']}.{name}" if "" in names else None
        return (names[start] + name[len(start) :]).removeprefix(".")

    return rename


def _starts(path: str) -> list[str]:
    """Return the path, and those of the modules around it, from the innermost on."""
    parts = path.split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


def _complete(
    partners: Partners, left: list[Tensor], right: list[Tensor], rename: Callable[[str], str | None]
) -> Partners:
    """Give gradients and updates the partners of their tensors, and match the rest by role."""
    new_names = {one.name: other.name for one, other in partners.items()}
    by_name = {one.name: one for one in right}
    for one in left:
        prefix = _OF_ANOTHER_TENSOR.get(one.kind, "")
        source = new_names.get(one.name.removeprefix(prefix)) if prefix else None
        if source is not None and prefix + source in by_name:
            partners[one] = by_name[prefix + source]
    taken = set(partners.values())
    rest = [one for one in left if one not in partners]
    return partners | _by_role(rest, [one for one in right if one not in taken], rename)


def _by_role(
    left: list[Tensor], right: list[Tensor], rename: Callable[[str], str | None]
) -> Partners:
    """Match tensors by layer, call, kind and key. For the rest, ignore the key, then the root."""
    partners: Partners = {}
    for role in (_exact_role, _role_without_key, _role_without_root):
        sides: dict[Hashable, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for tensor in left:
            if tensor.layer is None or (layer := rename(tensor.layer)) is not None:
                sides[role(tensor, tensor.layer and layer)][0].append(tensor)
        for tensor in right:
            sides[role(tensor, tensor.layer)][1].append(tensor)
        for ours, theirs in sides.values():
            if len(ours) == len(theirs) or role is _exact_role:
                partners.update(zip(ours, theirs, strict=False))
        taken = set(partners.values())
        left = [tensor for tensor in left if tensor not in partners]
        right = [tensor for tensor in right if tensor not in taken]
    return partners


def _exact_role(tensor: Tensor, layer: str | None) -> Hashable:
    if layer is None:
        return tensor.name
    return layer, tensor.call, tensor.kind, tensor._key


def _role_without_key(tensor: Tensor, layer: str | None) -> Hashable:
    """Ignore the output's key, since a rewritten model may return a tuple in place of a dict."""
    if tensor.kind not in _KINDS_OF_A_CALL:
        return _exact_role(tensor, layer)
    return layer, tensor.call, tensor.kind, tensor._key.partition("_")[0]


def _role_without_root(tensor: Tensor, layer: str | None) -> Hashable:
    """Ignore the root's name. It is the name of the model's class, which may have changed."""
    if tensor.layer is None or tensor.layer != tensor.layer_class:
        return _exact_role(tensor, layer)
    key = tensor._key.partition("_")[0] if tensor.kind in _KINDS_OF_A_CALL else tensor._key
    return None, tensor.call, tensor.kind, key, tensor._is_loss


def _by_order(left: list[Tensor], right: list[Tensor], a: Trial, b: Trial) -> Partners:
    partners: Partners = {}
    for kind in ("parameter", "buffer", "input", "output", "activation", "attention"):
        ours, theirs = ([one for one in side if one.kind == kind] for side in (left, right))
        if ours and theirs:
            pairs = _align(_likeness(_traits(ours, a), _traits(theirs, b)))
            partners |= {ours[i]: theirs[j] for i, j in pairs}
    return partners


def _traits(tensors: list[Tensor], trial: Trial) -> np.ndarray:
    """Return rows for the shapes, the classes and the norms, at each tensor's first step."""
    traits = np.full((3, len(tensors)), np.nan)
    for i, one in enumerate(tensors):
        place = one.steps(modes.GLOBAL)[0], modes.GLOBAL
        with contextlib.suppress(DamagedValueError):
            shape = one._describe(*place, "all" if len(trial.workers()) > 1 else None).shape
            sketch = one._sketch(*place, None)
            norm = np.linalg.norm(sketch) if len(sketch) else one.reduction_values(*place).get("l2")
            traits[:, i] = hash(shape) % 2**53, hash(one.layer_class) % 2**53, norm
    return traits


def _likeness(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Shapes must be equal. Where one model has more layers of a shape, the rest tells which."""
    (shapes, classes, norms), (other_shapes, other_classes, other_norms) = a[:, :, None], b[:, None]
    with np.errstate(all="ignore"):
        closeness = np.nan_to_num(1 / (1 + 50 * np.abs(np.log(norms / other_norms))))
    return np.where(shapes == other_shapes, 1 + (classes == other_classes) + 2 * closeness, -np.inf)


def _align(likeness: np.ndarray) -> list[tuple[int, int]]:
    """Return the pairs, in the order of both sides, whose likeness has the largest sum."""
    best = np.zeros(np.add(likeness.shape, 1))
    for i, row in enumerate(likeness):
        best[i + 1, 1:] = np.maximum.accumulate(np.maximum(best[i, 1:], best[i, :-1] + row))
    pairs, (i, j) = [], likeness.shape
    while i and j:
        if best[i, j] == best[i - 1, j]:
            i -= 1
        elif best[i, j] == best[i, j - 1]:
            j -= 1
        else:
            i, j = i - 1, j - 1
            pairs.append((i, j))
    return pairs
