"""Compares two runs tensor by tensor, and finds where their error jumps."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tensortap import _arguments as check
from tensortap import _html
from tensortap._errors import NotFoundError
from tensortap._modes import modes
from tensortap._query.diff import Difference
from tensortap._query.distances import Distance, distances
from tensortap._query.jumps import Limits
from tensortap._query.matching import Names
from tensortap._query.pairs import as_trial, pair_tensors
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap._text import abridged, counted, printable

_MOST_VALUES = 30_000
_SOURCES = {"raw": "raw values", "sketch": "sketches", "summary": "summaries"}


@dataclass(frozen=True)
class TensorError:
    """How one tensor differs from its counterpart. docs/compare.md describes the fields."""

    name: str
    other_name: str
    kind: str
    layer: str | None
    error: float | None
    cosine: float | None
    source: str | None
    limit: float


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`. `str(comparison)` is its verdict.

    Args:
        first_jump: The first tensor whose error rounding does not explain, or None.
        step, mode: The step of that jump, or else the first one that was compared.
        errors: Each tensor's relative error and cosine at that step, in execution order.
        only_in_a, only_in_b: The names of the tensors that the other run lacks.
        message: The verdict, with what it rests on.

    Example:
        >>> comparison = tt.compare("runs/a", "runs/b")
        >>> worst = max(comparison.errors, key=lambda one: one.error or 0)
    """

    first_jump: Difference | None
    step: int
    mode: modes
    errors: list[TensorError]
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    message: str

    def __str__(self) -> str:
        return self.message

    def _rows(self, mark: str, no_mark: str | None) -> list[dict[str, object]]:
        """The table of errors, whose last column has `mark` at the first jump."""
        jump = self.first_jump.tensor if self.first_jump else None
        return [
            {
                "tensor": one.name,
                "error": one.error,
                "cosine": one.cosine,
                "from": one.source,
                "": mark if one.name == jump else no_mark,
            }
            for one in self.errors
        ]

    def _repr_html_(self) -> str:
        rows = self._rows("\N{LEFTWARDS ARROW} first jump", None)
        place = next((i for i, row in enumerate(rows) if row[""]), None)
        return _html.section(
            _html.paragraph(self.message),
            "" if place is None else _html.table(rows[max(place - 5, 0) : place + 6]),
            _html.folded(
                f"All errors at {self.mode.name.lower()} step {self.step}", _html.table(rows)
            ),
        )


def compare(
    a: Trial | check.PathLike, b: Trial | check.PathLike, *, names: Names = None
) -> Comparison:
    """Give each tensor's relative error between two runs, and find the first that is no rounding.

    Record both runs with the reduction "sketch", or with raw values. Summaries show much less.

    Args:
        a, b: The runs, as Trials or as folders. Errors are relative to `a`.
        names: How to match modules that have other names. A dict or a function turns a module's
            path or a tensor's name in `a` into that in `b`. "order" goes by order and shape.

    Example:
        >>> tt.compare("runs/a", "runs/a").first_jump is None
        True
    """
    a, b = as_trial("a", a), as_trial("b", b)
    pairing = pair_tensors(a, b, names)
    partners = {pair.a.name: (pair.a, pair.b) for pair in pairing.pairs if _is_compared(pair.a)}
    only = {
        key: tuple(one.name for one in side)
        for key, side in (("only_in_a", pairing.only_in_a), ("only_in_b", pairing.only_in_b))
    }
    steps = _shared_steps(a, b, list(partners.values()))
    limits, shown, jump, work, done = Limits(), None, None, 0, 0
    for mode, step, follows_directly in steps:
        pairs = [partners[n] for n in a.tensor_names(step=step, mode=mode) if n in partners]
        found = list(distances(a, b, pairs, step, mode))
        rows = list(zip(found, limits.of_step(found, follows_directly), strict=True))
        jumps = ((one, limit) for one, limit in rows if one.mismatch or one.error > limit)
        if first := next(jumps, None):
            jump = _describe(*first, step, mode, only)
        if jump or (shown is None and any(one.source for one in found)):
            shown = mode, step, rows
        work, done = work + len(found), done + 1
        if jump or work > _MOST_VALUES:
            break
    if shown is None:
        raise NotFoundError(
            "the runs have no values that can be compared. Record both in the same mode, with the"
            ' same save_config, and with the reduction "sketch".'
        )
    mode, step, rows = shown
    errors = [_error(*row) for row in rows]
    message = jump.message if jump else _agreement(errors, done, len(steps))
    for trial, own in zip((a, b), only.values(), strict=True):
        if own:
            run = printable(str(trial.path))
            message += f" Only {run} has {counted(len(own), 'tensor')}: {abridged(own)}."
    return Comparison(first_jump=jump, step=step, mode=mode, errors=errors, message=message, **only)


def _is_compared(tensor: Tensor) -> bool:
    """These sum up other tensors, in a way that depends on the ranks and on the kernels."""
    return tensor.kind != "attention" and "vitals" not in tensor._collections


def _shared_steps(
    a: Trial, b: Trial, pairs: list[tuple[Tensor, Tensor]]
) -> list[tuple[modes, int, bool]]:
    """Return each with whether it directly follows the one before."""
    # Losses are saved at every step, but without the layers they cannot show where an error began.
    of_layers = [pair for pair in pairs if pair[0].layer and not pair[0]._is_loss]

    def has_inner_layer(tensors: Iterable[Tensor]) -> bool:
        return any(one.layer and one.layer != one.layer_class for one in tensors)

    has_layers = all(has_inner_layer(map(one.tensor, one.tensor_names())) for one in (a, b))
    if not pairs or (has_layers and not has_inner_layer(pair[0] for pair in pairs)):
        raise NotFoundError(
            "the runs share no layer's tensor. If their modules have other names, match them with"
            ' names="order" or with a dict. The command takes --names.'
        )
    places = []
    for mode in (one for one in a._saved_modes() if one in b._saved_modes()):
        ours, theirs = (
            trial._query(
                [pair[side].name for pair in of_layers or pairs],
                mode,
                is_exact_mode=True,
                is_any_worker=True,
            ).table()
            for side, trial in enumerate((a, b))
        )
        for step in set(ours.steps) & set(theirs.steps):
            places.append((a.global_step(mode, step), mode, step))
    places.sort(key=lambda place: place[0])
    before = [-1, *(place[0] for place in places)]
    return [
        (mode, step, at == last + 1) for (at, mode, step), last in zip(places, before, strict=False)
    ]


def _error(distance: Distance, limit: float) -> TensorError:
    a, source = distance.a, distance.source
    error = distance.error if source else None
    return TensorError(
        a.name, distance.b.name, a.kind, a.layer, error, distance.cosine, source, limit
    )


def _describe(
    distance: Distance, limit: float, step: int, mode: modes, only: dict[str, tuple[str, ...]]
) -> Difference:
    a, b = distance.a, distance.b
    place = printable(a.name) + (f" ({printable(a.layer_class)})" if a.layer_class else "")
    place += f", which is {printable(b.name)} in the second run" if a.name != b.name else ""
    evidence = distance.mismatch
    if evidence is None:
        least = "at least " if distance.source == "summary" else ""
        cosine = "" if distance.cosine is None else f" and its cosine {distance.cosine:.4f}"
        evidence = (
            f"by {_SOURCES[str(distance.source)]}, its relative error is {least}"
            f"{distance.error:.2g}{cosine}. The dtypes and the tensors before it explain up to"
            f" {limit:.2g}"
        )
    when = f"{mode.name.lower()} step {step}"
    return Difference(
        step=step,
        tensor=a.name,
        message=f"the error first jumps at {when}, in {place}: {evidence}.",
        mode=mode,
        layer=a.layer,
        call=a.call,
        only_in_a=only["only_in_a"],
        only_in_b=only["only_in_b"],
    )


def _agreement(errors: list[TensorError], compared: int, shared: int) -> str:
    steps = counted(compared, "step") if compared == shared else f"the first {compared:,} steps"
    sources = [one.source for one in errors]
    used = [f"{sources.count(key):,} by {word}" for key, word in _SOURCES.items() if key in sources]
    message = f"no error jumps beyond rounding in {steps}. Tensors compared: {', '.join(used)}."
    if None in sources:
        message += f" {sources.count(None):,} more lack the data, or the shape, to be compared."
    judged = [one for one in errors if one.error and one.limit < 1 and math.isfinite(one.error)]
    if judged:
        worst = max(judged, key=lambda one: one.error or 0)
        name = printable(worst.name)
        message += f" The largest error at the first step is {worst.error:.2g}, in {name}."
    if 2 * sources.count("summary") > len(sources):
        message += (
            " Summaries give only a lower bound, and miss a permutation. Record both runs with the"
            ' reduction "sketch" to see more.'
        )
    return message
