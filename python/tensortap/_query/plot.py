"""Draws one tensor's curve with matplotlib."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensortap._errors import DependencyError
from tensortap._text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_MARKERS = 50


def draw_curve(
    ax: Axes | None,
    name: str,
    x_label: str,
    y_label: str,
    curve: dict[int, float],
    bad_counts: dict[int, float],
) -> Axes:
    """`bad_counts` has the number of NaN and Inf values at each step, which no curve can show."""
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise DependencyError("plot needs matplotlib. Run: pip install matplotlib") from error
        ax = pyplot.subplots(figsize=(7, 3), layout="constrained")[1]
    text = printable(name).replace("$", r"\$")  # Matplotlib would read a formula.
    is_first = not ax.lines
    marker = "." if len(curve) <= _MOST_MARKERS else ""
    ax.plot(list(curve), list(curve.values()), marker=marker, label=text)
    was_bad = False
    for step, count in bad_counts.items():
        if count > 0 and not was_bad:
            ax.axvline(step, color="tab:red", linestyle=":")
        was_bad = count > 0
    ax.set(xlabel=x_label, ylabel=y_label, title=text if is_first else "")
    ax.locator_params(axis="x", integer=True)
    if not is_first:
        ax.legend()
    return ax
