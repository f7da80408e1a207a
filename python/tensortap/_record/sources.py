"""What the C++ recorder reads of a Python program. It calls these functions without its lock."""

from __future__ import annotations

import itertools
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor, nn

# A function that reports a call of one layer: of (args, kwargs), or of (args, kwargs, output).
Reporter = Callable[..., None]


class LayerSpec(NamedTuple):
    path: str
    class_name: str
    identity: int  # The same for every path to one module, and never used for another.
    is_loss: bool = False
    expects_calls: bool = True
    activation: str = ""  # The "relu", "tanh" or "sigmoid" with which a foreign layer ends.
    has_channels_last: bool = False


class StateTensor(NamedTuple):
    layer: int  # The index of its LayerSpec.
    is_buffer: bool
    key: str
    tensor: Tensor


class Parallelism(NamedTuple):
    splits_layers: bool = False  # The model uses tensor parallelism.
    receives_inputs: bool = False  # It is a pipeline stage other than the first.
    sends_outputs: bool = False  # It is a pipeline stage other than the last.
    is_replicated: bool = False  # Each rank has a copy of all parameters, as under DDP.


@dataclass
class ModelSource:
    """How to read one model. The functions must not keep the model or the hook alive."""

    # The torch module of each LayerSpec. They are read only in place of the next two functions.
    modules: list[weakref.ref[nn.Module]] = field(default_factory=list)
    read_state: Callable[[], list[StateTensor]] | None = None
    is_training: Callable[[], bool] | None = None
    # Whether an earlier call of the root is still running, although a new one has begun.
    is_reentered: Callable[[], bool] | None = None
    is_reducing_gradients: Callable[[], bool] | None = None
    parallelism: Parallelism = field(default_factory=Parallelism)
    may_end_steps: bool = True  # False if the hook calls `begin_iteration` instead.


@dataclass
class Shard:
    """The ordinary tensor within a subclass, and which part of the whole it is."""

    local: Tensor
    is_in_flight: bool = False  # A collective is still writing it.
    part: int = 0
    parts: int = 0  # It is 0 if that is not known.
    spans_all_ranks: bool = False
    is_addend: bool = False  # The whole is the sum of the ranks' parts.
    first_index: int = 0  # That of its first element in the flattened whole, or -1 if not known.


@dataclass(frozen=True)
class Frontend:
    """How one kind of Hook differs from the others."""

    flatten: Callable[[object, object], list[tuple[str, Tensor]]]
    find_shard: Callable[[Tensor], Shard | None]
    describe_arguments: Callable[[object, object], str]  # Of a call, for a snapshot.
    find_backward_loss: Callable[[], Tensor | None]
    has_torch_tensors: bool = True  # If not, only `flatten` can find the tensors of a call.
    conventions: Literal["tensortap", "smdebug", "keras"] = "tensortap"


def is_interruption(error: BaseException, trace: TracebackType | None) -> bool:
    """Whether an exception that passes through our code is the program's own, and must go on.

    Python runs a signal handler in the middle of any function, and the handler may raise anything.
    It shows in the traceback as a function that was given its caller's frame as an argument.
    """
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _line in traceback.walk_tb(trace)]
    return any(
        argument is caller
        for caller, callee in itertools.pairwise(frames)
        for value in callee.f_locals.values()
        for argument in (value if type(value) is tuple else (value,))
    )
