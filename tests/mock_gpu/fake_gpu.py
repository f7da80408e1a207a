"""A fake accelerator for tests, which counts what is asked of it and can lag, hang or fail.

Loading it changes torch for the whole process, so its tests need a pytest session of their own.
"""

import contextlib
import ctypes
import dataclasses
import functools
import os
import threading
import types
import weakref
from pathlib import Path

import torch

NAME = "fakegpu"  # As in accelerator.cpp.
DEVICE_COUNT = 16  # As in accelerator.h.
CAPTURE_MODES = ["global", "thread_local", "relaxed"]
BUILT = Path(__file__).resolve().parents[2] / "build" / "dev" / "tests" / "mock_gpu"


@dataclasses.dataclass(frozen=True)
class Counters:
    """See control.h for what each one counts."""

    ops: int
    bytes_read: int
    host_waits: int
    largest_allocation: int
    launches: int
    kernel_bytes: int
    driver_waits: int
    driver_allocations: int
    illegal_calls: int
    other_thread_calls: int


class _RawCounters(ctypes.Structure):
    _fields_ = [(field.name, ctypes.c_int64) for field in dataclasses.fields(Counters)]


def _open(name, mode=ctypes.RTLD_LOCAL):
    path = Path(os.environ.get("TENSORTAP_MOCK_GPU", BUILT)) / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Run scripts/build.")
    return ctypes.CDLL(str(path), mode)


@functools.cache
def _library():
    """Registers the device. The functions of control.h are found through this library too."""
    torch.utils.rename_privateuse1_backend(NAME)
    library = _open("libfake_accelerator.so")
    library.mock_gpu_counters.restype = _RawCounters
    library.fake_gpu_memory_in_use.restype = ctypes.c_int64
    library.fake_gpu_describe.restype = ctypes.c_char_p
    module = types.ModuleType(NAME)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: DEVICE_COUNT,
        current_device=torch.accelerator.current_device_index,
        device=lambda given: torch.accelerator.device_index(_index_of(given)),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Random ops draw from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        _is_in_bad_fork=lambda: False,
        # FSDP needs these.
        Stream=lambda priority=0: torch.Stream(NAME),
        Event=lambda: torch.Event(NAME),
        stream=lambda stream: stream,
        current_stream=torch.accelerator.current_stream,
        set_device=torch.accelerator.set_device_index,
    )
    torch._register_device_module(NAME, module)
    module.registrations = _register_autocast()
    return library


def _register_autocast():
    """Casts for the few of CUDA's autocast ops that small models need. Keep the result alive."""
    key = "AutocastPrivateUse1"
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def call(op, dtype, *args, **kwargs):
        def cast(value):
            is_real = isinstance(value, torch.Tensor) and value.is_floating_point()
            if not is_real or value.dtype == torch.float64:
                return value
            return value.to(dtype or torch.get_autocast_dtype(NAME))

        with torch._C._ExcludeDispatchKeyGuard(keys):
            return op(*map(cast, args), **kwargs)

    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, key)
    for dtype, names in [
        (None, ["linear", "matmul", "mm", "addmm", "bmm", "conv2d"]),
        (torch.float32, ["layer_norm", "cross_entropy_loss", "mse_loss"]),
    ]:
        for name in names:
            aten.impl(name, functools.partial(call, getattr(torch.ops.aten, name), dtype), key)
    return others, aten


def _index_of(device):
    return device if isinstance(device, int) else torch.device(device).index


def _check(status):
    if status != 0:
        raise RuntimeError(f"CUDA error: {_library().fake_gpu_describe(status).decode()}")


class Graph:
    """Like torch.cuda.CUDAGraph. A capture needs a side stream, and changes no tensor."""

    def __init__(self):
        self._number = ctypes.c_uint64()

    def capture_begin(self, pool=None, capture_error_mode="global"):
        _check(_library().fake_gpu_begin_capture(CAPTURE_MODES.index(capture_error_mode)))

    def capture_end(self):
        _check(_library().fake_gpu_end_capture(ctypes.byref(self._number)))
        weakref.finalize(self, _library().fake_gpu_destroy_graph, self._number).atexit = False

    def replay(self):
        _check(_library().fake_gpu_replay(self._number))


class FakeGpu:
    Graph = Graph
    is_real = False
    has_driver = False

    def __init__(self):
        self._library = _library()
        self.device = torch.device(NAME, 0)

    @property
    def counters(self):
        """The counts since the last reset, which later work does not change."""
        raw = self._library.mock_gpu_counters()
        return Counters(*(getattr(raw, name) for name, _ in raw._fields_))

    def reset(self):
        """Sets the counters to zero."""
        self._library.mock_gpu_reset_counters()

    def restore(self):
        """Ends any lag, hang, error, memory limit and fault of the compiler."""
        self._library.mock_gpu_restore()
        self.limit_memory(None)

    def use_next_device(self):
        """Moves `device` on to one that tensortap has not seen, and restores it.

        Tensortap remembers for the whole process that a GPU has failed, and which of its kernels
        have compiled. So call this after `fail`, and both before and after `break_compiler`.
        """
        self.restore()
        self.device = torch.device(NAME, self.device.index + 1)
        torch.accelerator.set_device_index(self.device.index)

    def lag(self, seconds):
        """Results and events reach the host this long after they were queued."""
        self._library.mock_gpu_set_lag(ctypes.c_double(seconds))

    def hang(self):
        """Nothing reaches the host until `release`, so `item()` would block."""
        self._library.mock_gpu_set_hung(True)

    def release(self):
        self._library.mock_gpu_set_hung(False)

    @contextlib.contextmanager
    def never_waiting(self):
        """Hangs the device for a block, and fails if the block cannot end without it."""
        was_stuck = threading.Event()
        rescue = threading.Timer(30, lambda: (was_stuck.set(), self.release()))
        waits = self.counters.host_waits
        self.hang()
        rescue.start()
        try:
            yield
        finally:
            rescue.cancel()
            self.release()
        assert not was_stuck.is_set(), "the host waited for the device"
        assert self.counters.host_waits == waits

    def fail(self):
        """A device-side assert. Earlier results still arrive, unless the device is hung."""
        self._library.mock_gpu_fail()

    def break_compiler(self):
        self._library.mock_gpu_set_compiler_broken(True)

    @property
    def memory_in_use(self):
        return self._library.fake_gpu_memory_in_use()

    def limit_memory(self, size):
        """Raises torch.OutOfMemoryError when all tensors together would pass so many bytes."""
        self._library.fake_gpu_set_memory_limit(ctypes.c_int64(-1 if size is None else size))

    def synchronize(self):
        torch.accelerator.current_stream(self.device).synchronize()

    def Stream(self):
        return torch.Stream(self.device)

    @contextlib.contextmanager
    def stream(self, stream):
        with stream:
            yield

    @contextlib.contextmanager
    def graph(self, graph, stream=None):
        """Like torch.cuda.graph."""
        with self.stream(stream or self.Stream()):
            graph.capture_begin()
            try:
                yield
            finally:
                graph.capture_end()


@functools.cache
def _gpu():
    return FakeGpu()


def load(with_driver):
    """Registers the device, and returns the one object that controls it.

    With the driver, tensortap treats the device as an NVIDIA GPU from then on, and runs its own
    kernels. Without, it treats it as any other accelerator.
    """
    gpu = _gpu()
    if with_driver:
        for name in ("libcuda.so.1", "libnvrtc.so.13"):
            if _open(name, ctypes.RTLD_GLOBAL)._handle != ctypes.CDLL(name)._handle:
                raise RuntimeError(f"The real {name} is loaded. Use a CPU build of torch.")
        from tensortap import _capture

        _capture.use_cuda_driver_for_tests()
        gpu.has_driver = True
    elif gpu.has_driver:
        raise RuntimeError("The mock driver is on. Run these tests in a session of their own.")
    return gpu
