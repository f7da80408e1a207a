"""What a run holds, for rules that relate one tensor to another."""

from __future__ import annotations

from functools import cached_property

from tensortap._modes import modes
from tensortap._query.tensor import Tensor
from tensortap._query.trial import Trial
from tensortap.rules._curve import Curve, curves_of


def is_loss(tensor: Tensor) -> bool:
    return "losses" in tensor._collections


def is_bias(tensor: Tensor) -> bool:
    """Also true of a bias's gradient and update. The same test as the collection `biases`."""
    return "bias" in tensor._key


class Survey:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.tensors = [trial.tensor(name) for name in trial.tensor_names()]
        self._is_modeless = trial._training_mode() is modes.GLOBAL

    def curves_of(self, tensor: Tensor) -> list[Curve]:
        """Of its training steps, or else of its first mode."""
        modeless = list(curves_of(tensor, modes.GLOBAL)) if self._is_modeless else []
        return modeless or list(curves_of(tensor))

    def of_kind(self, kind: str) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.kind == kind]

    def relative(self, tensor: Tensor, kind: str) -> Tensor | None:
        """The gradient of a parameter, the parameter of an update, and so on."""
        return self._by_role.get((tensor.layer, tensor.call, tensor._key, kind))

    @cached_property
    def kinds(self) -> set[str]:
        return {tensor.kind for tensor in self.tensors}

    @cached_property
    def layers_with_parameters(self) -> set[str | None]:
        return {tensor.layer for tensor in self.tensors if tensor.kind in ("parameter", "gradient")}

    @cached_property
    def _by_role(self) -> dict[tuple[str | None, int | None, str, str], Tensor]:
        return {(t.layer, t.call, t._key, t.kind): t for t in reversed(self.tensors)}
