"""What we ask of Dynamo. None of it imports Dynamo, which takes seconds."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

Function = TypeVar("Function", bound=Callable[..., object])

# Those who record, and Dynamo's setting from before the first of them.
_holders: dict[int, bool] = {}
# Dynamo's limit on the graphs of one function, as we last set it.
_doubled_limit: int | None = None


def constant_when_traced(function: Function) -> Function:
    """As torch.compiler.assume_constant_result: Dynamo calls it, and does not trace it."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def traced_graph() -> Any:
    """Dynamo's record of the graph that it is tracing. Call it from a constant function."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def run_outside_graphs(function: Callable[..., None]) -> None:
    """Dynamo may still trace it as part of its caller, but compiles no graph for it alone."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def allow_twice_the_graphs() -> None:
    """Each graph of the user's becomes two. That must not take the job over Dynamo's limit."""
    global _doubled_limit
    config = torch._dynamo.config
    if config.recompile_limit != _doubled_limit:
        config.recompile_limit = _doubled_limit = 2 * config.recompile_limit


def guard_on_hooks(holder: object) -> None:
    """By default, a module shares the graph of any unhooked module of its class."""
    if "torch._dynamo" not in sys.modules:  # Any optimizer loads it.
        return
    config = torch._dynamo.config
    _holders[id(holder)] = next(iter(_holders.values()), config.skip_nnmodule_hook_guards)
    if config.skip_nnmodule_hook_guards and torch._dynamo.convert_frame.output_codes.seen:
        torch._dynamo.reset_code_caches()
    config.skip_nnmodule_hook_guards = False


def stop_guarding(holder: object) -> None:
    setting = _holders.pop(id(holder), None)
    if setting is not None and not _holders:
        torch._dynamo.config.skip_nnmodule_hook_guards = setting
