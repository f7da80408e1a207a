"""Python imports this when it starts. See Note [Recording a script with no edit].

It must not import torch, since a script may set variables such as CUDA_VISIBLE_DEVICES first. It
may also run in another Python that the script starts, which need not have tensortap.
"""

from __future__ import annotations

import atexit
import importlib.machinery
import importlib.util
import json
import os
import sys
import types


class _AfterTorch:
    """An import hook that runs once, for torch."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "torch":
            return None
        others = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (one.find_spec(name, None) for one in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        # Libraries also ask for the spec only to see whether torch is installed.
        def execute_and_install(module: types.ModuleType) -> None:
            del loader.exec_module
            execute(module)
            sys.meta_path.remove(self)
            if importlib.util.find_spec("tensortap"):
                from tensortap._run import finder

                finder.install()

        loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def _summarize(process: int) -> None:
    if os.getpid() == process:  # A forked child has inherited this function.
        from tensortap._run.summary import print_summary

        print_summary()


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if settings := os.environ.get("TENSORTAP_RUN"):
        sys.meta_path.insert(0, _AfterTorch())
        # Exit functions run in reverse order, so this one runs after the hook has closed.
        atexit.register(_summarize, json.loads(settings)["first_process"])
    # This file hides any sitecustomize of the user or of the system.
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = hidden = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(hidden)


_start()
