"""The package's modules do not import each other in a circle."""

import ast
import graphlib
from pathlib import Path

import pytest

import tensortap as tt

# The public API forces one circle: `Trial.check` runs rules, and `Rule.check` takes a Trial.
FORCED = {"tensortap._query.trial": {"tensortap.rules", "tensortap.rules._check"}}


def import_graph(package):
    """Maps each module to those that it imports, also in functions and under TYPE_CHECKING."""
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for pattern in ("*.py", "*.pyi")
        for path in package.rglob(pattern)
    }
    graph = {file.removesuffix(".__init__"): set() for file in files}
    for file, path in files.items():
        module = file.removesuffix(".__init__")
        for name in imported_names(file, ast.parse(path.read_text())):
            target, *packages = [part for part in prefixes(name) if part in graph] or [None]
            # Importing a.b.c also runs a.b, unless the importer lies within a.b itself.
            graph[module] |= {target, *(set(packages) - set(prefixes(module)))} - {None, module}
    return graph


def prefixes(name):
    return [name.rsplit(".", count)[0] for count in range(name.count(".") + 1)]


def imported_names(file, tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = prefixes(file)[node.level] if node.level else None
            for alias in node.names:
                yield ".".join(filter(None, (parent, node.module, alias.name)))


def test_there_is_no_import_circle():
    graph = import_graph(Path(tt.__file__).parent)
    for module, targets in FORCED.items():
        assert targets <= graph[module]
        graph[module] -= targets
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "source",
    [
        "def late():\n    import pkg.a",
        "if TYPE_CHECKING:\n    from pkg.a import Name",
        "from . import a",
    ],
)
def test_an_indirect_import_counts(tmp_path, source):
    package = tmp_path / "pkg"
    package.mkdir()
    (package / "a.py").write_text("from pkg import b")
    (package / "b.py").write_text(source)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(package)).prepare()
