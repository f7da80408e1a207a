"""Finds the samples of a batch that cause a NaN or a spike, by running the model on fewer."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tensortap._record import torch_internals
from tensortap._replay.model import ModelCopy
from tensortap._replay.passes import Call, Outcome, loss_key, norm_of

_MOST_PASSES = 160


def with_batch_dimension(call: Call, model: ModelCopy) -> Call:
    """Torch's recurrent and attention layers take the time steps first, unless told otherwise."""
    first = next(iter(call.inputs.values()), None)
    layers = [one for one in model.modules.values() if getattr(one, "batch_first", True) is False]
    if first is None or first.dim() < 2 or not layers or first.size(0) == first.size(1):
        return call
    shapes: list[torch.Size] = []

    def note_shape(_layer: nn.Module, args: tuple[object, ...]) -> None:
        shapes.extend(one.shape[:2] for one in args[:1] if isinstance(one, Tensor))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note_shape))
        replace(call, output_gradients={}).run(model)
    return replace(call, batch_dimension=1) if shapes[:1] == [first.shape[:2]] else call


def _by_sample(call: Call, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield those tensors that have the batch's samples, with a row for each."""
    for tensor in filter(call.is_batch, tensors):
        yield tensor.movedim(call.batch_dimension, 0).reshape(call.batch_size, -1)


def nonfinite_samples(call: Call, tensors: Iterable[Tensor]) -> list[int]:
    rows = (~one.isfinite().all(dim=1) for one in _by_sample(call, tensors))
    return sorted({index for flags in rows for index in flags.nonzero().flatten().tolist()})


def failing_samples(
    call: Call, model: ModelCopy, fails: Callable[[Outcome], bool]
) -> tuple[list[int], bool]:
    """Return the samples that fail by themselves, and whether the search has tried them all.

    Each trial batch keeps its size, and the samples on trial keep their places in it. So they get
    the dropout masks that they had.
    """
    size = call.batch_size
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
            if fails(call.with_samples(indices).run(model)):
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


def _stand_out(measure: str, scores: Sequence[float], usual: float, huge: float) -> Excess | None:
    """Choose the scores near the largest, and any that is `huge` in itself."""
    known = {index: score for index, score in enumerate(scores) if math.isfinite(score)}
    if not known or max(known.values()) <= usual:
        return None
    least = min(usual + (max(known.values()) - usual) / 3, huge)
    samples = [index for index, score in known.items() if score >= least]
    others = [score for score in known.values() if score < least]
    of_those = statistics.median(known[index] for index in samples)
    return Excess(samples, measure, of_those, statistics.median(others) if others else None)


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
        if call.is_batch(whole):
            own.select(call.batch_dimension, sample).copy_(
                whole.select(call.batch_dimension, sample)
            )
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

    has_loss = loss_key(call.output_gradients) is not None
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
        mean = statistics.fmean(filter(math.isfinite, [*losses, whole]))
        is_summed = abs(mean * size - whole) < abs(mean - whole)
        scores = [loss * size if is_summed else loss for loss in losses]
        return _stand_out("loss", scores, usual_loss, usual_loss + abs(usual_loss) * max(size, 4))

    if has_loss:  # Each of these passes took the mean over one sample, not over the batch.
        scores = [score / size for score in scores]
    usual = usual_norm or statistics.median(scores) * math.sqrt(size)
    return _stand_out("gradient norm", scores, usual / math.sqrt(size), 3 * usual)
