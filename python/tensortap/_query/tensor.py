"""One tensor of a run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensortap import _arguments as check
from tensortap import _store
from tensortap._modes import ModeLike, mode_number

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def _scope(mode: ModeLike | None, worker: str | None) -> _store.Scope:
    return _store.Scope(mode_number(mode), check.optional_text("worker", worker))


class Tensor:
    """One tensor over its steps, from `Trial.tensor`.

    `mode` defaults to TRAIN, or else to the tensor's first mode, and `worker` to the first that has
    the tensor. `worker="all"` merges the summaries of all workers.
    """

    name: str
    kind: str
    """input, output, parameter, buffer, gradient, activation_gradient, optimizer_state, update,
    tensor or scalar."""
    layer: str | None
    layer_class: str | None
    call: int | None

    def __init__(self, run: _store.Run, name: str) -> None:
        self._run = run
        self._reader = _store.Tensor(run, name)
        info = self._reader.info()
        self.name, self.kind, layer, layer_class, self.call, self._key, self._collections = info
        self.layer, self.layer_class = layer or None, layer_class or None
        run.warn()

    def __repr__(self) -> str:
        return f"<tensortap.Tensor {self.name!r}>"

    def steps(self, mode: ModeLike | None = None) -> list[int]:
        """The steps at which it was saved."""
        steps = self._reader.steps(_scope(mode, None))
        self._run.warn()
        return steps

    def workers(self, step: int, mode: ModeLike | None = None) -> list[str]:
        """The workers that saved it at this step."""
        return self._reader.workers(check.integer("step", step), mode_number(mode))

    def value(
        self, step: int, mode: ModeLike | None = None, worker: str | None = None
    ) -> NDArray[Any]:
        """The raw value. bfloat16 and float8 widen to float32."""
        return self._reader.value(check.integer("step", step), _scope(mode, worker))

    def values(
        self, mode: ModeLike | None = None, worker: str | None = None
    ) -> dict[int, NDArray[Any]]:
        """The raw value of each step that has one."""
        values = self._reader.values(_scope(mode, worker))
        self._run.warn()
        return values

    def shape(
        self, step: int, mode: ModeLike | None = None, worker: str | None = None
    ) -> tuple[int, ...]:
        return tuple(self._reader.shape(check.integer("step", step), _scope(mode, worker)))

    def dtype(self, step: int, mode: ModeLike | None = None, worker: str | None = None) -> str:
        """Torch's name of its type in training, such as "bfloat16"."""
        return self._reader.describe(check.integer("step", step), _scope(mode, worker))[1]

    def reduction_value(
        self, step: int, name: str, mode: ModeLike | None = None, worker: str | None = None
    ) -> float:
        """A stored reduction, or else one computed from the raw value. A count is an int."""
        return self._reader.reduction_value(
            check.integer("step", step), check.text("name", name), _scope(mode, worker)
        )

    def reduction_values(
        self, step: int, mode: ModeLike | None = None, worker: str | None = None
    ) -> dict[str, float]:
        """All stored reductions but histograms; of a value that is only raw, the ten statistics."""
        return dict(
            self._reader.reduction_values(check.integer("step", step), _scope(mode, worker))
        )

    def histogram(
        self,
        step: int,
        mode: ModeLike | None = None,
        worker: str | None = None,
        *,
        absolute: bool = False,
    ) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """The edges and the counts of `histogram`, or with `absolute`, of `abs_histogram`."""
        return self._reader.histogram(
            check.integer("step", step), _scope(mode, worker), check.flag("absolute", absolute)
        )

    def _columns(self, mode: ModeLike | None, worker: str | None) -> _store.Columns:
        """Its reductions at every step, in one read. With no worker named, those of all workers."""
        columns = self._reader.columns(_scope(mode, worker))
        self._run.warn()
        return columns

    def _known_shape(
        self, step: int, mode: ModeLike | None, worker: str | None
    ) -> tuple[int, ...] | None:
        """smdebug saves none beside reductions, unless asked."""
        shape = self._reader.describe(step, _scope(mode, worker))[0]
        return None if shape is None else tuple(shape)

    def _stored_reductions(self, step: int, mode: ModeLike | None, worker: str | None) -> list[str]:
        return self._reader.describe(step, _scope(mode, worker))[3]

    def _is_raw(self, step: int, mode: ModeLike | None, worker: str | None) -> bool:
        return self._reader.describe(step, _scope(mode, worker))[2]
