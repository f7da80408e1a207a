"""What the watch and the rules report."""

from dataclasses import dataclass

from tensortap._modes import modes


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Where training went wrong. `phase` is set only by the watch, and only if it can tell."""

    rule: str
    step: int
    tensor: str | None
    message: str
    mode: modes = modes.TRAIN
    worker: str | None = None
    layer: str | None = None
    call: int | None = None
    phase: str | None = None

    def __str__(self) -> str:
        return self.message
