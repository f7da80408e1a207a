"""Rules of CONTRIBUTING.md that no compiler or linter checks."""

import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
CSRC = ROOT / "csrc/tensortap"


def sources(folder, *suffixes):
    files = [path for path in folder.rglob("*") if path.suffix in suffixes]
    assert files
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_no_class_is_defined_twice():
    """The linker would silently use the inline functions of one for both."""
    files_of = defaultdict(list)
    for name, text in sources(CSRC, ".h", ".cpp").items():
        namespaces = []
        text = re.sub(r"namespace [\w:]+ \{\n(\w.*;\n)+\}.*", "", text)  # Forward declarations.
        for line in text.splitlines():
            if opened := re.match(r"namespace ?([\w:]*) \{$", line):
                namespaces.append(opened[1] or f"(private to {name})")
            elif line.startswith("}  // namespace"):
                namespaces.pop()
            elif defined := re.match(
                r"(?:class|struct|enum class) (?:alignas\(\d+\) )?([\w:]+)[^;<]*\{", line
            ):
                files_of["::".join([*namespaces, defined[1]])].append(name)
    assert len(files_of) > 100
    assert {name: files for name, files in files_of.items() if len(files) > 1} == {}


def test_the_recorder_does_not_know_smdebug():
    for folder in ("recorder", "torch", "libtorch"):
        texts = sources(CSRC / folder, ".h", ".cpp")
        assert [name for name, text in texts.items() if "smdebug" in text.lower()] == []


def test_one_module_has_all_private_names_of_torch():
    private = re.compile(
        r"\btorch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import _|\._(version|base|forward_\w+)\b"
    )
    texts = sources(ROOT / "python/tensortap", ".py")
    own_modules = re.compile(r"\btensortap(\.\w+)+")  # Such as tensortap.rules._base.
    users = [name for name, text in texts.items() if private.search(own_modules.sub("", text))]
    assert users == ["_record/torch_internals.py"]
