"""Lists the modules of a model."""

from collections.abc import Iterator

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

# The attribute under which each kind of wrapper holds the module that it stands for.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
# Lightning and torchmetrics enter these by other methods.
_FORWARD_IS_OPTIONAL = ("LightningModule", "Metric", "MetricCollection")
_ALWAYS_FINITE = {
    *(nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
    *(nn.Identity, nn.Flatten, nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d),
}


def unwrap(module: nn.Module) -> nn.Module:
    for base in type(module).__mro__:
        if base.__name__ in _WRAPPERS and base.__module__.startswith("torch."):
            return unwrap(getattr(module, _WRAPPERS[base.__name__]))
    return module


def class_name(module: nn.Module) -> str:
    """`fully_shard` and its kin give a module a new class, such as FSDPNet for Net."""
    own = type(module)
    while len(own.__bases__) == 2 and own.__bases__[0].__module__.startswith("torch.distributed"):
        if not own.__name__.endswith(own.__bases__[1].__name__):
            break
        own = own.__bases__[1]
    return own.__name__


def walk(
    module: nn.Module, path: str = "", parents: tuple[int, ...] = ()
) -> Iterator[tuple[str, nn.Module]]:
    """Every path to every module, each parent before its children."""
    module = unwrap(module)
    if id(module) in parents:  # A child may refer back to its parent.
        return
    yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{path}.{name}" if path else name, (*parents, id(module)))


def expects_calls(module: nn.Module) -> bool:
    # MultiheadAttention uses the weights of its out_proj directly.
    never_called = nn.ModuleList | nn.ModuleDict | NonDynamicallyQuantizableLinear
    has_forward = "forward" in vars(module) or type(module).forward is not nn.Module.forward
    is_optional = any(base.__name__ in _FORWARD_IS_OPTIONAL for base in type(module).__mro__)
    return has_forward and not is_optional and not isinstance(module, never_called)


def keeps_values_finite(module: nn.Module) -> bool:
    """Whether it is one of torch's layers that cannot turn finite values into NaN or Inf."""
    return type(module) in _ALWAYS_FINITE and "forward" not in vars(module)
