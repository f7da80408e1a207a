"""A real GPU with the methods of the fake one that any test may use."""

import contextlib
import os

import fake_gpu
import pytest
import torch

CYCLES_PER_SECOND = 1.5e9  # Roughly. No test depends on the true rate.


class RealGpu:
    is_real = True

    def __init__(self):
        self.device = torch.device("cuda", 0)
        self.Graph, self.graph = torch.cuda.CUDAGraph, torch.cuda.graph
        self.Stream, self.stream = torch.cuda.Stream, torch.cuda.stream
        self.synchronize = self.restore = torch.cuda.synchronize

    def lag(self, seconds):
        """Delays the work that the current stream is given next."""
        torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))

    @contextlib.contextmanager
    def never_waiting(self):
        """Lets the device fall behind, and fails if torch waits for it."""
        self.lag(0.05)
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def fail(self):
        """Queues a device-side assert. The process cannot use CUDA after it."""
        values = torch.zeros(4, device=self.device)
        inside, outside = (torch.full((1,), index, device=self.device) for index in (0, 99))
        values.index_select(0, inside)  # Loading the kernel may wait for the device.
        self.lag(0.5)  # So that this call returns before the assert fires.
        values.index_select(0, outside)


def open_gpu():
    if torch.cuda.is_available():
        return RealGpu()
    if os.environ.get("TENSORTAP_REQUIRE_CUDA") == "1":
        raise RuntimeError("TENSORTAP_REQUIRE_CUDA=1, but torch finds no GPU.")
    if torch.version.cuda or torch.version.hip:
        pytest.skip("there is no GPU, and the mock needs a CPU build of torch")
    return fake_gpu.load(with_driver=True)
