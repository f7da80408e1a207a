"""Finds the samples of a batch that cause a NaN or a spike, by running the model on fewer."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from tensortap._record import torch_internals
from tensortap._replay.model import ModelCopy
from tensortap._replay.passes import Call, attempt, norm_of

_MOST_PASSES = 160
_IGNORED_LABEL = -100


def with_batch_dimension(call: Call, model: ModelCopy) -> Call:
    key, first = next(iter(call.inputs.items()), ("", None))
    if first is None or first.dim() < 2:
        return call
    # A detection model takes a list of images, whose first dimension has the channels.
    arguments = call.arguments["args"].get("tuple") or [{}]
    if "list" in arguments[0] and first.dim() == 3 and first.size(0) in (1, 3):
        return replace(call, batch_dimension=None)
    if not _is_time_first(call, key, model):
        return call
    # With as many time steps as samples, a padding mask looks like a target.
    squares = [one for one in call.inputs.values() if one.shape[:2] == (first.size(1),) * 2]
    is_unclear = any(
        one is not first and one.dim() == 2 and call.dimension_of(one) is not None
        for one in squares
    )
    return replace(call, batch_dimension=None if is_unclear else 1)


def _is_time_first(call: Call, key: str, model: ModelCopy) -> bool:
    """Torch's recurrent and attention layers take the time steps first, unless told otherwise."""
    layers = [one for one in model.modules.values() if getattr(one, "batch_first", True) is False]
    probe = call.inputs[key]
    if not layers:
        return False
    if probe.size(0) == probe.size(1):
        probe = torch.cat([probe, probe[:, :1]], dim=1)
    shapes: list[torch.Size] = []

    def note_shape(_layer: nn.Module, args: tuple[object, ...]) -> None:
        shapes.extend(one.shape[:2] for one in args[:1] if isinstance(one, Tensor))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note_shape))
        attempt(
            lambda: replace(call, inputs={**call.inputs, key: probe}, output_gradients={}).run(
                model
            )
        )
    return shapes[:1] == [probe.shape[:2]]


def _by_sample(call: Call, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield those tensors that have the batch's samples, with a row for each."""
    for tensor in tensors:
        if (dimension := call.dimension_of(tensor)) is not None:
            yield tensor.movedim(dimension, 0).reshape(call.batch_size, -1)


def nonfinite_samples(call: Call, tensors: Iterable[Tensor]) -> list[int]:
    rows = (~one.isfinite().all(dim=1) for one in _by_sample(call, tensors))
    return sorted({index for flags in rows for index in flags.nonzero().flatten().tolist()})


def failing_samples(size: int, fails: Callable[[Sequence[int]], bool]) -> tuple[list[int], bool]:
    """Return the samples that cause a fault, and whether the search has tried them all."""
    found, has_tried_all = _fail_by_themselves(size, fails)
    if size == 1 or (found and has_tried_all and len(found) < size):
        return found, True
    # Copies of a sample may fail just because they are alike, as in a distance between samples.
    if found and all(attempt(partial(fails, [one])) for one in {found[0], found[-1]}):
        return found, has_tried_all
    if size > _MOST_PASSES:
        return [], True
    needed = [one for one in range(size) if not fails([*range(one), *range(one + 1, size)])]
    return needed if len(needed) <= size / 2 else [], True


def _fail_by_themselves(
    size: int, fails: Callable[[Sequence[int]], bool]
) -> tuple[list[int], bool]:
    """Each trial batch is filled with copies, so that the samples keep their dropout masks."""
    found: list[int] = []
    groups = [range(size)]  # Each of these is known to fail.
    for _ in range(_MOST_PASSES // 2):
        found += [group[0] for group in groups if len(group) == 1]
        groups = [group for group in groups if len(group) > 1]
        if not groups:
            break
        group = groups.pop()
        for half in (group[len(group) // 2 :], group[: len(group) // 2]):
            indices = [half[(place - half[0]) % len(half)] for place in range(size)]
            if fails(indices):
                groups.append(half)
    found += [group[0] for group in groups if len(group) == 1]
    return sorted(found), all(len(group) == 1 for group in groups)


@dataclass(frozen=True)
class Excess:
    """The samples that account for a spike."""

    samples: list[int]
    measure: str
    of_those: float
    """The median of that measure over those samples."""
    of_others: float | None


def _stand_out(
    measure: str, scores: Sequence[float], usual: float, huge: float, weights: Sequence[float] = ()
) -> Excess | None:
    """Choose the scores whose excess is near the largest, and any that is `huge` in itself."""
    known = {index: score for index, score in enumerate(scores) if math.isfinite(score)}
    excesses = {i: (score - usual) * (weights[i] if weights else 1) for i, score in known.items()}
    if not known or max(excesses.values()) <= 0:
        return None
    least = min(max(excesses.values()) / 3, huge - usual)
    samples = [index for index, excess in excesses.items() if excess >= least]
    others = [score for index, score in known.items() if index not in samples]
    of_those = statistics.median(known[index] for index in samples)
    return Excess(samples, measure, of_those, statistics.median(others) if others else None)


def _weights_in_mean(call: Call) -> list[float]:
    """A mean over tokens gives each sample the weight of its labels. The weights average 1."""
    for rows in _by_sample(call, call.inputs.values()):
        counts = (rows != _IGNORED_LABEL).sum(dim=1).double()
        if rows.dtype == torch.int64 and 0 < counts.sum() < rows.numel():
            return list((counts / counts.mean()).tolist())
    return [1.0] * call.batch_size


@contextlib.contextmanager
def _with_running_statistics(norms: list[nn.Module]) -> Iterator[None]:
    for norm in norms:
        norm.training = False
    try:
        yield
    finally:
        for norm in norms:
            norm.training = True


def _with_gradient_of(call: Call, sample: int) -> Call:
    gradients = {}
    for key, whole in call.output_gradients.items():
        gradients[key] = own = torch.zeros_like(whole)
        if (dimension := call.dimension_of(whole)) is not None:
            own.select(dimension, sample).copy_(whole.select(dimension, sample))
    return replace(call, output_gradients=gradients)


def excess_samples(
    call: Call, model: ModelCopy, usual_loss: float | None, usual_norm: float | None
) -> Excess | None:
    """Judge by each sample's loss if `usual_loss` is given, and otherwise by its gradient norm."""
    size = call.batch_size
    norms = [
        one for one in model.modules.values() if torch_internals.is_batch_norm(one) and one.training
    ]
    # BatchNorm lets one huge input spoil the outputs of all samples alike.
    for rows in _by_sample(call, call.inputs.values()) if norms else ():
        sizes = rows.double().square().mean(dim=1).sqrt().tolist()
        middle = statistics.median_low(sizes)
        if rows.is_floating_point() and max(sizes) > 4 * middle > 0:
            return _stand_out("input's root mean square", sizes, middle, 4 * middle)

    has_loss, weights = call.has_own_loss, _weights_in_mean(call)
    if norms and not has_loss and usual_loss is None:
        scores = [norm_of(_with_gradient_of(call, i).run(model).gradients) for i in range(size)]
    elif usual_loss is None:
        with _with_running_statistics(norms):
            scores = [norm_of(call.with_samples([i]).run(model).gradients) for i in range(size)]
    else:
        forward = replace(call, output_gradients={})
        whole = forward.run(model).loss or 0
        with _with_running_statistics(norms):
            losses = [forward.with_samples([i]).run(model).loss or 0 for i in range(size)]
        # The model may sum its samples' losses, or divide them by the tokens of the whole step.
        terms = (loss * weight for loss, weight in zip(losses, weights, strict=True))
        mean = statistics.fmean(filter(math.isfinite, [*terms, whole]))
        huge = usual_loss + abs(usual_loss) * max(size, 4)
        if abs(mean * size - whole) < abs(mean - whole):
            return _stand_out("loss", [loss * size for loss in losses], usual_loss, huge)
        return _stand_out("loss", losses, usual_loss, huge, weights)

    if has_loss:  # Each of these passes took the mean over one sample, not over the batch.
        scores = [score * weight / size for score, weight in zip(scores, weights, strict=True)]
    usual = usual_norm or statistics.median(scores) * math.sqrt(size)
    return _stand_out("gradient norm", scores, usual / math.sqrt(size), 3 * usual)
