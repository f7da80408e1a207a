"""The compiled modules work in a process that also holds another protobuf, as TensorFlow's does."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensortap as tt

# An allocator whose memory glibc's `free` refuses, as it does tcmalloc's.
ALLOCATOR = """
#include <stddef.h>
#include <string.h>
void* __libc_memalign(size_t, size_t);
void __libc_free(void*);
void* memalign(size_t alignment, size_t size) {
  size_t offset = alignment < 32 ? 32 : alignment;
  char* start = __libc_memalign(offset, offset + size);
  size_t* block = (size_t*)(start + offset);
  block[-3] = size, block[-2] = offset, block[-1] = 0;
  return block;
}
void free(void* block) { if (block) __libc_free((char*)block - ((size_t*)block)[-2]); }
size_t malloc_usable_size(void* block) { return block ? ((size_t*)block)[-3] : 0; }
void* malloc(size_t size) { return memalign(0, size); }
void* calloc(size_t count, size_t size) { return memset(malloc(count * size), 0, count * size); }
void* aligned_alloc(size_t alignment, size_t size) { return memalign(alignment, size); }
int posix_memalign(void** out, size_t alignment, size_t size) {
  return !(*out = memalign(alignment, size));
}
void* realloc(void* old, size_t size) {
  size_t had = malloc_usable_size(old);
  void* block = memcpy(malloc(size), old, had < size ? had : size);
  free(old);
  return block;
}
"""


def compile_library(path, source):
    command = ["cc", "-shared", "-fPIC", "-fno-builtin", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


@pytest.fixture(scope="module")
def other_protobuf(tmp_path_factory):
    """A library that defines each protobuf symbol in our binaries, as a function that crashes."""
    binaries = Path(tt._store.__file__).parent.rglob("*.so*")
    listing = subprocess.check_output(["nm", "-D", *binaries], text=True)
    symbols = set(re.findall(r" (_Z[A-Z]+6google8protobuf\w+)", listing))
    symbols.add("_ZN6google8protobuf23ShutdownProtobufLibraryEv")
    source = "".join(f"void {symbol}(void) {{ __builtin_trap(); }}\n" for symbol in symbols)
    return compile_library(tmp_path_factory.mktemp("protobuf") / "other.so", source)


@pytest.mark.parametrize(
    ("other_is_first", "preloads_allocator"), [(True, False), (False, False), (True, True)]
)
def test_another_protobuf_does_no_harm(run, other_protobuf, other_is_first, preloads_allocator):
    load_other = f"ctypes.CDLL({other_protobuf!r}, ctypes.RTLD_GLOBAL)"
    code = f"""if True:
        import ctypes, torch
        {load_other if other_is_first else ""}
        import tensortap
        {load_other}
        with tensortap.Hook({str(run)!r}, export_tensorboard=True) as hook:
            hook.save_scalar("x", 3)
            hook.save_tensor("y", torch.ones(1000))
        trial = tensortap.create_trial({str(run)!r})
        print(trial.tensor_names(regex="^x"), int(trial.tensor("x").value(0)))
    """
    environment = dict(os.environ)
    if preloads_allocator:
        environment["LD_PRELOAD"] = compile_library(run.parent / "allocator.so", ALLOCATOR)
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout) == (0, "['x'] 3\n"), result.stderr
