"""The command `precision`."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from tensortap._cli.terminal import paragraph, print_json, table
from tensortap._modes import modes
from tensortap._query.precision import FORMATS, Forecast, TensorForecast, forecast
from tensortap._query.trial import Trial
from tensortap._text import counted, printable

_ROWS = 10
_NOTABLE_SHARE = 0.01


def precision(options: argparse.Namespace) -> int:
    trial = Trial(options.run)
    saved = trial._saved_modes()
    training = trial._training_mode()
    usual = training if training in saved or not saved else saved[0]
    mode = modes[options.mode.upper()] if options.mode else usual
    names = trial.tensor_names(regex=options.regex, collection=options.collection)
    dtype = "float8_e4m3fn" if options.dtype == "float8" else options.dtype
    result = forecast(trial, dtype, names, mode)
    if options.json:
        print_json(result)
        return 0
    most = len(result.tensors) if options.all else _ROWS
    paragraph(
        f"{trial.path}: a forecast for {dtype}, from {counted(len(result.tensors), 'tensor')}."
    )
    _print_overflows(result, most)
    _print_flushes(result, most)
    return 0


def _print_some(
    tensors: list[TensorForecast], most: int, row: Callable[[TensorForecast], dict[str, object]]
) -> None:
    rows = [{"tensor": one.name, **row(one)} for one in tensors[:most]]
    table(rows, list(rows[0]))
    if len(tensors) > most:
        print(f"and {len(tensors) - most:,} more. --all prints each.")


def _print_overflows(result: Forecast, most: int) -> None:
    limit = FORMATS[result.dtype].largest
    print()
    if FORMATS[result.dtype].is_scaled:
        paragraph(
            f"Each tensor gets the one scale that brings its largest magnitude to {limit:g},"
            " so none overflows."
        )
        return
    overflowing = [one for one in result.tensors if one.overflows_at is not None]
    overflowing.sort(key=lambda one: one.overflows_at or 0)
    if overflowing:
        paragraph(
            f"{counted(len(overflowing), 'tensor')} would overflow, which happens above {limit:g}."
            f" The first is {printable(overflowing[0].name)}. Keep those layers in float32,"
            " or use bfloat16."
        )
        _print_some(
            overflowing, most, lambda one: {"largest": one.largest, "from step": one.overflows_at}
        )
    else:
        nearest = max(result.tensors, key=lambda one: one.largest)
        paragraph(
            f"No tensor would overflow, which happens above {limit:g}. The largest magnitude is"
            f" {nearest.largest:.4g}, in {printable(nearest.name)}."
        )
    print()
    if result.loss_scale is None:
        paragraph("The run has no gradients, from which to choose a loss scale.")
    else:
        scale = f"{result.loss_scale:.0f}" if result.loss_scale >= 1 else f"{result.loss_scale:g}"
        paragraph(f"A loss scale of up to {scale} fits: no gradient would overflow.")


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}"


def _print_flushes(result: Forecast, most: int) -> None:
    print()
    known = [one for one in result.tensors if one.flushed is not None]
    if not known:
        paragraph(
            'The run lacks the reduction "exponents", which tells what would flush to zero. Add it'
            " to the ReductionConfig, or record with the default options."
        )
        return
    notable = [one for one in known if (one.flushed or 0) >= _NOTABLE_SHARE]
    notable.sort(key=lambda one: -(one.flushed or 0))
    if not notable:
        paragraph(f"No tensor would have {_NOTABLE_SHARE:.0%} of its elements flush to zero.")
        return
    paragraph(
        f"{counted(len(notable), 'tensor')} would have {_NOTABLE_SHARE:.0%} or more of their"
        " nonzero elements flush to zero."
    )
    _print_some(
        notable,
        most,
        lambda one: {
            "flushed": _percent(one.flushed),
            "with that loss scale": _percent(one.flushed_with_loss_scale),
            "scale": one.scale,
        },
    )
