"""Keeps Dynamo from running, for a hooked module, a graph that was traced without the hooks."""

import sys

import torch

# Those who record, and Dynamo's setting from before the first of them.
_holders: dict[int, bool] = {}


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
