"""Writes runs as smdebug lays them out, with none of our code."""

import json
import struct

import numpy as np
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

DTYPES = {
    "float32": 1,
    "float64": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 5,
    "int8": 6,
    "complex64": 8,
    "int64": 9,
    "bool": 10,
    "uint16": 17,
    "complex128": 18,
    "float16": 19,
    "uint32": 22,
    "uint64": 23,
}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def record(name, step, value):
    array = np.asarray(value)
    tensor = field(2, b"".join(field(2, field(1, length)) for length in array.shape))
    if array.dtype.kind == "U":
        tensor += b"".join(field(8, text.encode()) for text in array.tolist())
    else:
        tensor = field(1, DTYPES[array.dtype.name]) + tensor + field(4, array.tobytes())
    summary = field(1, field(1, name.encode()) + field(8, tensor))
    event = b"\x09" + struct.pack("<d", 1e9 + step) + field(2, step) + field(5, summary)
    length = struct.pack("<Q", len(event))
    return length + struct.pack("<I", masked_crc32c(length)) + event + b"\xb3\xc0\x2d\x06"


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents if isinstance(contents, bytes) else json.dumps(contents).encode())
    return path


def write_step(run, step, values, *, shapes=None, mode="GLOBAL", mode_step=None, worker="worker_0"):
    """Returns the index file."""
    stem = f"{step:012}_{worker}"
    meta = {"mode": mode, "mode_step": step if mode_step is None else mode_step}
    events, listed = b"", []
    for name, value in values.items():
        framed = record(name, step, value)
        listed.append({"tensorname": name, "start_idx": len(events), "length": len(framed)})
        events += framed
    if values:
        meta["event_file_name"] = f"events/{step:012}/{stem}.tfevents"
        write(run / meta["event_file_name"], events)
    sized = [{"tensorname": n, "originalname": n, "shape": s} for n, s in (shapes or {}).items()]
    index = {"meta": meta, "tensor_payload": listed, "shape_payload": sized}
    return write(run / f"index/{step // 1000:09}/{stem}.json", index)


def write_collections(run, **patterns):
    listed = {
        name: {"name": name, "include_regex": own, "tensor_names": []}
        for name, own in patterns.items()
    }
    contents = {"collections": listed, "_meta": {"num_workers": 1}}
    return write(run / "collections/000000000/worker_0_collections.json", contents)


def finish(run):
    write(run / "training_job_end.ts", b"")
