"""The package's structure: imports run one way, and no class does everything."""

import ast
import inspect
from graphlib import TopologicalSorter

import forkd
from support import ROOT

PACKAGE = ROOT / "python/forkd"
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
    if path.stem != "__init__"
}
MAX_METHODS = 60


def imports_of(path):
    """Also those under TYPE_CHECKING and inside functions."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{each.name}" for each in node.names]
            assert node.level == 0, f"{path} has a relative import"
            assert node.module != "forkd" or set(names) <= set(MODULES), f"{path} imports the top"
            yield from [node.module, *names]


def test_no_modules_import_each_other():
    graph = {name: set(imports_of(path)) & set(MODULES) for name, path in MODULES.items()}
    assert "forkd._async.lifecycle" in graph["forkd._async.sandbox"]
    TopologicalSorter(graph).prepare()  # which names a cycle


def test_no_public_class_has_too_many_methods():
    for name in forkd.__all__:
        bases = getattr(getattr(forkd, name), "__mro__", ())
        ours = [vars(base) for base in bases if base.__module__.startswith("forkd")]
        methods = {key for each in ours for key, value in each.items() if inspect.isroutine(value)}
        assert len(methods) <= MAX_METHODS, name
