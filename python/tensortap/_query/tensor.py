"""Reads one tensor of a run."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

from tensortap import _arguments as check
from tensortap import _html, _store
from tensortap._arguments import mode_number
from tensortap._errors import NotFoundError
from tensortap._modes import ModeLike, modes
from tensortap._query.plot import draw_curve
from tensortap._text import counted

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.axes import Axes
    from numpy.typing import NDArray

_ROWS_IN_HTML = 10


class Description(NamedTuple):
    """What was saved of a tensor at one step."""

    shape: tuple[int, ...] | None
    """None if the shape was not saved, which happens only in runs of smdebug."""
    dtype: str
    is_raw: bool
    reductions: list[str]


def _scope(mode: ModeLike | None, worker: str | None) -> _store.Scope:
    return _store.Scope(mode_number(mode), check.optional_text("worker", worker))


def _at(step: int, mode: ModeLike | None, worker: str | None) -> tuple[int, _store.Scope]:
    return check.integer("step", step), _scope(mode, worker)


class Tensor:
    """One tensor over all its saved steps. Get it from `Trial.tensor`, not from the constructor.

    In all methods, `mode` defaults to TRAIN, or to the tensor's first mode if it has no TRAIN step.
    `worker` defaults to the first worker that saved the tensor, and "all" merges the reductions of
    all workers.

    Example:
        >>> weight = trial.tensor("fc.weight")
        >>> weight.steps(), weight.workers(0), weight.shape(0), weight.dtype(0)
        ([0, 1, 2], ['worker_0'], (2, 4), 'float32')
        >>> std = weight.reduction_value(2, "std")
        >>> std == weight.reduction_values(2)["std"]
        True
        >>> edges, counts = weight.histogram(2)
        >>> loss = trial.tensor("loss")
        >>> first, by_step = loss.value(0), loss.values()
    """

    name: str
    kind: str
    """One of input, output, parameter, buffer, gradient, activation_gradient, optimizer_state,
    update, tensor, scalar, snapshot, attention and activation."""
    layer: str | None
    layer_class: str | None
    call: int | None

    def __init__(self, run: _store.Run, name: str) -> None:
        self._reader = _store.Tensor(run, name)
        info = self._reader.info()
        self.name, self.kind, layer, layer_class, self.call, self._key, self._collections = info
        self.layer, self.layer_class = layer or None, layer_class or None

    def __repr__(self) -> str:
        return f"<tensortap.Tensor {self.name!r}>"

    def _repr_html_(self) -> str:
        steps, mode = self.steps(), modes(self._reader.default_mode()).name.lower()
        half = _ROWS_IN_HTML // 2
        shown = steps if len(steps) <= _ROWS_IN_HTML else steps[:half] + steps[-half:]
        rows = []
        for step in shown:
            shape, dtype, *_ = self._describe(step, None, None)
            is_number = self._is_number(step, None, None)
            values = (
                {"value": self.value(step).item()} if is_number else self.reduction_values(step)
            )
            rows.append({"step": step, "shape": shape, "dtype": dtype, **values})
        text = f"{self._role()}, saved at {counted(len(steps), f'{mode} step')}."
        if len(shown) < len(steps):
            text += " These are the first and the last. plot() draws them all."
        return _html.section(_html.paragraph(text, title=self.name), _html.table(rows))

    def steps(self, mode: ModeLike | None = None) -> list[int]:
        """Return the steps at which the tensor was saved.

        Args:
            mode: The mode whose steps to list.
        """
        return self._reader.steps(_scope(mode, None))

    def workers(self, step: int, mode: ModeLike | None = None) -> list[str]:
        """Return the workers that saved the tensor at a step.

        Args:
            step, mode: As for `value`.
        """
        return self._reader.workers(check.integer("step", step), mode_number(mode))

    def value(
        self, step: int, mode: ModeLike | None = None, worker: str | None = None
    ) -> NDArray[Any]:
        """Return the raw value as a NumPy array. bfloat16 and float8 values become float32.

        Args:
            step: The number of a saved step.
            mode: The mode in which `step` is counted.
            worker: The worker whose record to read, such as "worker_1".
        """
        return self._reader.value(*_at(step, mode, worker))

    def values(
        self, mode: ModeLike | None = None, worker: str | None = None
    ) -> dict[int, NDArray[Any]]:
        """Return a dict from step to raw value, for the steps that have one.

        Args:
            mode, worker: As for `value`.
        """
        return self._reader.values(_scope(mode, worker))

    def shape(
        self, step: int, mode: ModeLike | None = None, worker: str | None = None
    ) -> tuple[int, ...]:
        """Return the tensor's shape at a step.

        Args:
            step, mode, worker: As for `value`.
        """
        return tuple(self._reader.shape(*_at(step, mode, worker)))

    def dtype(self, step: int, mode: ModeLike | None = None, worker: str | None = None) -> str:
        """Return torch's name for the dtype that the tensor had in training, such as "bfloat16".

        Args:
            step, mode, worker: As for `value`.
        """
        return self._describe(step, mode, worker).dtype

    def reduction_value(
        self, step: int, name: str, mode: ModeLike | None = None, worker: str | None = None
    ) -> float:
        """Return one reduction. If it was not saved, it is computed from the raw value.

        Args:
            name: The reduction, such as "std". A count, such as "isnan", is returned as an int.
            step, mode, worker: As for `value`.
        """
        return self._reader.reduction_value(
            check.integer("step", step), check.text("name", name), _scope(mode, worker)
        )

    def reduction_values(
        self, step: int, mode: ModeLike | None = None, worker: str | None = None
    ) -> dict[str, float]:
        """Return all saved reductions that are single numbers, by name.

        If only the raw value was saved, the ten default statistics are computed from it.

        Args:
            step, mode, worker: As for `value`.
        """
        return dict(self._reader.reduction_values(*_at(step, mode, worker)))

    def histogram(
        self,
        step: int,
        mode: ModeLike | None = None,
        worker: str | None = None,
        *,
        absolute: bool = False,
    ) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Return the edges of the histogram's bins, and their counts.

        Args:
            step, mode, worker: As for `value`.
            absolute: Read `abs_histogram`, the histogram of the absolute values.
        """
        return self._reader.histogram(*_at(step, mode, worker), check.flag("absolute", absolute))

    def exponents(
        self, step: int, mode: ModeLike | None = None, worker: str | None = None
    ) -> NDArray[np.int64]:
        """Return 256 counts: entry i is for the magnitudes from 2 ** (i - 127) up to twice that.

        Zeros, NaN and Inf are not counted. The first and the last entry also count all that lies
        beyond them.

        Args:
            step, mode, worker: As for `value`.
        """
        return self._reader.exponents(*_at(step, mode, worker))

    def channel_rms(
        self, step: int, mode: ModeLike | None = None, worker: str | None = None
    ) -> NDArray[np.float64]:
        """Return each channel's root mean square. Ask for "channel_rms" in the ReductionConfig.

        The channels are dimension 1 of a 4-d or 5-d tensor, and the last dimension of any other.

        Args:
            step, mode, worker: As for `value`.
        """
        return self._reader.channel_rms(*_at(step, mode, worker))

    def plot(
        self,
        reduction: str | None = None,
        mode: ModeLike | None = None,
        worker: str | None = None,
        *,
        ax: Axes | None = None,
    ) -> Axes:
        """Draw a curve over the saved steps, and return its axes. This needs matplotlib.

        A red line marks the step at which NaN or Inf values begin.

        Args:
            reduction: The reduction to draw. The default is the value of a scalar, and "l2" for any
                other tensor, or the first saved reduction if that was not saved.
            mode, worker: As for `value`.
            ax: The axes to draw on. By default, it makes a new figure.

        Example:
            >>> ax = trial.tensor("fc.weight").plot("abs_max")
        """
        check.optional_text("reduction", reduction)
        scope = _scope(mode, worker)
        steps = self._reader.steps(scope)
        mode = modes(self._reader.default_mode()) if mode is None else check.as_mode(mode)
        if not steps:
            raise NotFoundError(f"{self.name!r} was saved at no {mode.name.lower()} step.")
        label = None
        if reduction is None and self._is_number(steps[0], mode, worker):
            label, reduction = "value", "mean"
        elif not reduction:
            first = self.reduction_values(steps[0], mode, worker)
            reduction = "l2" if "l2" in first else next(iter(first), "l2")
        curve, bad_counts = {}, {}
        for step in steps:
            with contextlib.suppress(NotFoundError):  # The watch saves fewer reductions.
                curve[step] = self._reader.reduction_value(step, reduction, scope)
            saved = dict(self._reader.reduction_values(step, scope))
            bad_counts[step] = saved.get("isnan", 0) + saved.get("isinf", 0)
        if not curve:
            self.reduction_value(steps[0], reduction, mode, worker)  # Its error names the cause.
        x_label = f"{mode.name.lower()} step"
        return draw_curve(ax, self.name, x_label, label or reduction, curve, bad_counts)

    def _role(self) -> str:
        owner = f" of {self.layer}" if self.layer else ""
        owner += f" ({self.layer_class})" if self.layer_class else ""
        return self.kind.replace("_", " ") + owner

    def _is_number(self, step: int, mode: ModeLike | None, worker: str | None) -> bool:
        shape, _, is_raw, _ = self._describe(step, mode, worker)
        return is_raw and shape is not None and set(shape) <= {1}

    def _sketch(self, step: int, mode: ModeLike, worker: str | None) -> NDArray[np.float64]:
        """Return the sketch of the whole tensor. It is empty if the run does not give one."""
        return self._reader.sketch(*_at(step, mode, worker))

    def _placement(self, step: int, mode: ModeLike, worker: str) -> tuple[int, int] | None:
        """Return which of how many parts the worker holds. There are 0 if that is not known."""
        return self._reader.placement(*_at(step, mode, worker))

    @property
    def _is_loss(self) -> bool:
        return "losses" in self._collections

    def _describe(self, step: int, mode: ModeLike | None, worker: str | None) -> Description:
        shape, dtype, is_raw, reductions = self._reader.describe(*_at(step, mode, worker))
        return Description(None if shape is None else tuple(shape), dtype, is_raw, reductions)
