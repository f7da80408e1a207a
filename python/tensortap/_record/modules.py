"""Lists and classifies the modules of a model."""

import inspect
import re
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from tensortap._capture import MOST_WALKS_OF_A_MODULE
from tensortap._record.torch_internals import WRAPPED_MODULE, children

# Lightning and torchmetrics may call other methods of these instead of `forward`.
_FORWARD_IS_OPTIONAL = ("LightningModule", "Metric", "MetricCollection")
_MEASURED_OP = re.compile("att(entio)?n|softmax|relu", re.IGNORECASE)
_ALWAYS_FINITE = {
    *(nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
    *(nn.Identity, nn.Flatten, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
}


def unwrap(module: nn.Module) -> nn.Module:
    for base in type(module).__mro__:
        if base.__name__ in WRAPPED_MODULE and base.__module__.startswith(("torch.", "deepspeed.")):
            return unwrap(getattr(module, WRAPPED_MODULE[base.__name__]))
    return module


def class_name(module: nn.Module) -> str:
    """The name of the user's class. `fully_shard` changes a module's class from Net to FSDPNet."""
    own = type(module)
    while len(own.__bases__) == 2 and own.__bases__[0].__module__.startswith("torch.distributed"):
        if not own.__name__.endswith(own.__bases__[1].__name__):
            break
        own = own.__bases__[1]
    return own.__name__


def walk(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Every path to every module, each parent before its children."""
    visits: Counter[int] = Counter()
    parents: set[int] = set()

    def paths_from(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        module = unwrap(module)
        if id(module) in parents:  # A child may refer back to its parent.
            return
        yield path, module
        visits[id(module)] += 1
        if visits[id(module)] > MOST_WALKS_OF_A_MODULE:
            return
        parents.add(id(module))
        for name, child in children(module).items():
            if child is not None:
                yield from paths_from(child, f"{path}.{name}" if path else name)
        parents.remove(id(module))

    return paths_from(model, "")


def structure_of(modules: Iterable[weakref.ref[nn.Module]]) -> list[int] | None:
    """A value that changes if a module gains, loses or swaps a child. It keeps none alive."""
    try:
        return [id(child) for weak in modules for child in children(weak()).values()]  # type: ignore[arg-type]
    except AttributeError:  # One of the modules is gone.
        return None


def expects_calls(module: nn.Module) -> bool:
    # MultiheadAttention uses the weights of its out_proj directly.
    never_called = nn.ModuleList | nn.ModuleDict | NonDynamicallyQuantizableLinear
    has_forward = "forward" in vars(module) or type(module).forward is not nn.Module.forward
    is_optional = any(base.__name__ in _FORWARD_IS_OPTIONAL for base in type(module).__mro__)
    return has_forward and not is_optional and not isinstance(module, never_called)


def keeps_values_finite(module: nn.Module) -> bool:
    """Whether it is one of torch's layers that cannot turn finite values into NaN or Inf."""
    return type(module) in _ALWAYS_FINITE and "forward" not in vars(module)


def may_run_measured_ops(module: nn.Module) -> bool:
    """Whether a module without children seems to run attention or a ReLU in its own code.

    Only such a module gets the extra hook that tells its ops from those of its parent.
    """
    kind = type(module)
    names = getattr(getattr(inspect.unwrap(kind.forward), "__code__", None), "co_names", ())
    is_torchs_own = kind.__module__.startswith("torch.")
    return not is_torchs_own and any(map(_MEASURED_OP.search, (kind.__name__, *names)))
