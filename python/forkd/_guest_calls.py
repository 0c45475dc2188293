"""The guest's half of `call` and `fork_map`, which the client sends as source.

It runs under Python 3.8 or later. Only the host makes the pickles that it loads.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import importlib
import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

RAISED = "application/vnd.forkd.raised"
# Each of the host's modules has globals here, which last from call to call.
namespaces: dict[str, dict[str, Any]] = {}
# What fork_map has loaded, for the forks to find.
mapped: list[tuple[Loader, Any]] = []


def parse(text: str, line: int, filename: str) -> Any:
    """The statement that a definition's lines are. They may be indented."""
    if text[:1].isspace():
        node: Any = ast.parse("\n" * (line - 2) + "if 1:\n" + text, filename).body[0]
        return node.body[0]
    return ast.parse("\n" * (line - 1) + text, filename).body[0]


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def compile_function(entry: dict[str, Any]) -> types.CodeType:
    """It is compiled inside another that is never run, so no default or annotation is evaluated."""
    name, free, filename = entry["name"], entry["free"], entry["filename"]
    if "code" in entry:
        if entry["python"] != sys.implementation.cache_tag:
            raise TypeError(
                f"cannot send {name}: it has no source, and its bytecode is for {entry['python']}, "
                f"where the guest has {sys.implementation.cache_tag}. Define it in a file"
            )
        loaded: types.CodeType = marshal.loads(entry["code"])
        return loaded
    own_name = f"global {name}" if name.isidentifier() and name not in free else "pass"
    tree: Any = ast.parse(f"def outer({', '.join(free)}): {own_name}")
    tree.body[0].body.append(parse(entry["text"], entry["line"], filename))
    [outer] = _inner(compile(tree, filename, "exec", entry["flags"], dont_inherit=True))
    found = _inner(outer)[-1]  # those of its defaults come first
    return found if found.co_name == name else _inner(found)[-1]  # as with type parameters


def _inner(code: types.CodeType) -> list[types.CodeType]:
    return [each for each in code.co_consts if isinstance(each, types.CodeType)]


class GuestNames(dict):  # type: ignore[type-arg]
    """As builtins, it lets a function find the guest's own variables where the host has none."""

    def __missing__(self, name: str) -> Any:
        return vars(sys.modules["__main__"])[name]


class Loader:
    """Makes the functions and classes that the host has described, as pickles refer to them."""

    def __init__(self, entries: list[dict[str, Any]]) -> None:
        self.entries = entries
        self.made: dict[int, Any] = {}

    def load(self, pickled: bytes) -> Any:
        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(self.resolve)

        return Unpickler(io.BytesIO(pickled)).load()

    def resolve(self, reference: tuple[Any, ...]) -> Any:
        kind, what = reference
        if kind == "value":
            return sys.modules["forkd_values"].loads(what)
        if kind == "modules":
            return next(iter([importlib.import_module(name) for name in what]))
        if what not in self.made:
            entry = self.entries[what]
            make = self.make_function if "free" in entry else self.make_class
            make(what, entry, _namespace(entry["module"]))
            _keep_source(entry)
        return self.made[what]

    def bind(self, namespace: dict[str, Any], pickles: dict[str, bytes]) -> None:
        for name, pickled in pickles.items():
            try:
                namespace[name] = self.load(pickled)
            except ImportError as error:
                raise ImportError(f"cannot send {name}: the guest lacks it: {error}") from None

    def make_function(self, index: int, entry: dict[str, Any], namespace: dict[str, Any]) -> None:
        code = compile_function(entry)
        cells = {name: types.CellType() for name in code.co_freevars}
        function = types.FunctionType(code, namespace, None, None, tuple(cells.values()))
        cache = entry["cache"]
        self.made[index] = function if cache is None else functools.lru_cache(**cache)(function)
        function.__defaults__, function.__kwdefaults__ = self.load(entry["defaults"])
        self.bind(namespace, entry["globals"])
        for name in cells.keys() & entry["cells"].keys():
            cells[name].cell_contents = self.load(entry["cells"][name])

    def make_class(self, index: int, entry: dict[str, Any], namespace: dict[str, Any]) -> None:
        self.bind(namespace, entry["needs"])
        if index not in self.made:  # a method of its base may have needed it
            tree = ast.Module([parse(entry["text"], entry["line"], entry["filename"])], [])
            exec(compile(tree, entry["filename"], "exec", entry["flags"], True), namespace)
            self.made[index] = namespace[entry["name"]]
            self.bind(namespace, entry["globals"])

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Display what the host needs to raise an exception again."""
        try:
            yield
        except Exception as error:
            sent = {each: index for index, each in self.made.items()}
            kind = next(k for k in type(error).__mro__ if k in sent or k.__module__ == "builtins")
            name = sent.get(kind, kind.__name__)
            descriptions: list[object] = [[name, [f"{type(error).__name__}: {error}"], {}]]
            if type(error) in sent:
                descriptions.insert(0, [name, error.args, vars(error)])
            elif type(error) is kind:
                descriptions.insert(
                    0, [name, error.__reduce__()[1], {}]
                )  # args lacks a file's path
            for described in descriptions:
                with contextlib.suppress(TypeError):
                    text = sys.modules["forkd_values"].dumps(described)
                    vars(builtins)["display"]({RAISED: text}, raw=True)
                    break
            raise


def _namespace(module: str) -> dict[str, Any]:
    fresh = {"__name__": "__main__", "__builtins__": GuestNames(vars(builtins))}
    return namespaces.setdefault(module, fresh)


def _keep_source(entry: dict[str, Any]) -> None:
    """For tracebacks."""
    filename, first, own = entry["filename"], entry["line"] - 1, entry["text"].splitlines(True)
    lines = [*linecache.cache.get(filename, (0, None, []))[2]]  # type: ignore[misc]
    lines += ["\n"] * (first + len(own) - len(lines))
    lines[first : first + len(own)] = own
    linecache.cache[filename] = (0, None, lines, filename)


def _unpack(payload: str) -> Any:
    # The interpreter would keep the code that holds the payload, for tracebacks.
    linecache.cache.pop(sys._getframe(2).f_code.co_filename, None)
    return sys.modules["forkd_values"].loads(payload)


def _invoke(loader: Loader, function: Any, arguments: bytes) -> Any:
    with loader.reporting():
        args, kwargs = loader.load(arguments)
        result = function(*args, **kwargs)
    return _awaiting(loader, result) if isinstance(result, types.CoroutineType) else result


async def _awaiting(loader: Loader, coroutine: Any) -> Any:
    with loader.reporting():
        return await coroutine


def call(payload: str) -> Any:
    entries, function, arguments = _unpack(payload)
    loader = Loader(entries)
    with loader.reporting():
        loaded = loader.load(function)
    return _invoke(loader, loaded, arguments)


def prepare(payload: str) -> None:
    entries, function = _unpack(payload)
    loader = Loader(entries)
    with loader.reporting():
        mapped[:] = [(loader, loader.load(function))]


def apply(payload: str) -> Any:
    return _invoke(*mapped[0], _unpack(payload))
