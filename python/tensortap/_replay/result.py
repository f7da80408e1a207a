"""What a replay returns."""

from dataclasses import dataclass, field

from tensortap import _html


@dataclass(frozen=True, kw_only=True)
class Replay:
    """What `replay` has found. `str(result)` is its message.

    Args:
        reproduced: Whether the incident happened again.
        message: All of this in words, with the ranges of the op's inputs and the result in float32.
        phase: "input", "parameter", "forward", "loss" or "backward", as in a `Finding`.
        layer: The innermost module that ran the op. For a spike, the one that the watch named.
        op: The first op to turn finite values into NaN or Inf, such as "sqrt". If that happens in
            the backward pass, this is the forward op whose gradient it is.
        file, line: The source line that called the op.
        samples: The indices of the samples that cause the incident, within their batch.
        micro_batch: Which batch that is, if the step had several.
    """

    reproduced: bool
    message: str
    phase: str | None = None
    layer: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    samples: list[int] = field(default_factory=list)
    micro_batch: int | None = None

    def __str__(self) -> str:
        return self.message

    def _repr_html_(self) -> str:
        return _html.section(_html.paragraph(self.message))
