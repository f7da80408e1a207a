"""Renames protobuf's symbols in the installed modules, and in the copy of it that they load.

TensorFlow makes the symbols of its own protobuf, another release, global. The loader would prefer
those to ours, and the first message would crash the process.
"""

import sys
from pathlib import Path

# A symbol must keep its length and its place in the GNU hash table. That hash takes 33 times a
# letter plus the next, so "ob" and "pA" hash alike.
NAMESPACE = b"6google8protobuf", b"6google8protpAuf"
# Under its old name, the loader would take an unchanged library that is loaded already for ours.
LIBRARY = "libprotobuf-lite.so", "libprotobuf-ours.so"

package = Path(sys.argv[1])
for path in [*package.glob("_*.so"), *package.glob(f"_libs/{LIBRARY[0]}*")]:
    data = path.read_bytes().replace(*NAMESPACE).replace(LIBRARY[0].encode(), LIBRARY[1].encode())
    mode = path.stat().st_mode
    path.unlink()  # A running process may have it mapped.
    renamed = path.with_name(path.name.replace(*LIBRARY))
    renamed.unlink(missing_ok=True)
    renamed.write_bytes(data)
    renamed.chmod(mode)
