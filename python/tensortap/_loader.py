"""Loads the shared library of the core. Import this module before `_store` or `_capture`.

Note [Loading beside TensorFlow]
TensorFlow makes the symbols of its own protobuf, another release than ours, visible to the whole
process. The dynamic loader prefers such symbols to those of a library's own dependencies, so the
core would call the wrong protobuf and crash. RTLD_DEEPBIND reverses that preference. If TensorFlow
is imported later, it changes nothing, because ctypes binds all symbols at once.

RTLD_DEEPBIND also bypasses the libraries in LD_PRELOAD, and AddressSanitizer refuses it. So it is
used only when another protobuf is visible, and only for the core. Applied to the Python modules,
it would make pybind11 pass memory from a preloaded allocator, such as tcmalloc, to glibc's `free`.
"""

import ctypes
import os

# google::protobuf::ShutdownProtobufLibrary(), which has this name in every release.
_PROTOBUF_SYMBOL = "_ZN6google8protobuf23ShutdownProtobufLibraryEv"

ctypes.CDLL(
    os.path.join(os.path.dirname(__file__), "_libs", "libtensortap_core.so"),
    os.RTLD_DEEPBIND if hasattr(ctypes.CDLL(None), _PROTOBUF_SYMBOL) else os.RTLD_LOCAL,
)
