"""Records an MXNet Gluon block. See docs/keras-mxnet.md."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensortap import _arguments as check
from tensortap._errors import DependencyError
from tensortap._library import require_torch
from tensortap._record.hook import Hook
from tensortap._record.options import HookOptions

require_torch()
try:
    import mxnet
except (ImportError, AttributeError) as error:  # The second is what a newer NumPy causes.
    raise DependencyError(
        f"this needs MXNet, which cannot be imported ({str(error).splitlines()[0]}). Run: "
        "pip install mxnet==1.9.1 'numpy<1.24'"
    ) from error

from tensortap.integrations._gluon_hook import GluonHook  # noqa: E402

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["attach"]


def attach(
    block: Any, out_dir: check.PathLike, *, trainer: Any = None, **options: Unpack[HookOptions]
) -> Hook:
    """Start recording a Gluon block. The Hook that is returned takes Gluon's objects and arrays.

    Args:
        block: The model. All blocks within it are recorded.
        out_dir: The folder of the run.
        trainer: With it, a step lasts until the trainer has updated the parameters.
        **options: Those of `tensortap.Hook`.

    Example:
        >>> with attach(net, "runs/a", trainer=trainer):
        ...     train(net, trainer)
    """
    # The arguments are checked first, since making the hook may overwrite a run.
    if not isinstance(block, mxnet.gluon.Block):
        check.refuse("block", "an mxnet.gluon.Block", block)
    if not isinstance(trainer, mxnet.gluon.Trainer | None):
        check.refuse("trainer", "an mxnet.gluon.Trainer", trainer)
    hook = GluonHook(out_dir, **options)
    try:
        hook.register_module(block)
        if trainer is not None:
            hook.register_optimizer(trainer)
    except BaseException:
        hook.close()
        raise
    return hook
