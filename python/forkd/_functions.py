"""Turns a local function and its arguments into code for a guest, and its reply into a value."""

import builtins
import inspect
import io
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from forkd import _guest_calls, _sources, _values
from forkd._errors import EvalError, GuestTracebackError, TransferError
from forkd._results import EvalResult

_PROTOCOL = 4  # which Python 3.8 reads
_PLAIN = (str, int, float, bytes, list, tuple, dict, bool, type(None))
_CacheWrapper = type(cache(len))


def value_of(reply: EvalResult) -> Any:
    if reply.error is not None:
        kind, _, message = reply.error.partition(": ")
        if kind == _values.UnsendableError.__name__:
            raise TransferError(message) from EvalError(reply)
        raise EvalError(reply)
    try:
        return None if reply.result is None else _values.loads(reply.result)
    except ImportError as error:
        raise TransferError(
            f"the value needs {error.name} here: install it, or send lists"
        ) from None
    except Exception as error:  # the guest may send anything
        raise TransferError(f"the guest's value cannot be read: {error!r:.200}") from None


class Parcel:
    """A function, with all that it refers to.

    The user's own functions and classes go as source, and those of libraries by name.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        if not callable(function):
            raise TransferError(f"{function!r:.60} is not a function: for code, use value()")
        self.name = str(getattr(function, "__name__", type(function).__name__))
        self._await = "await " if inspect.iscoroutinefunction(function) else ""
        self._sent: list[Any] = []
        self._entries: list[_sources.Entry] = []
        self._function = self._pickle(function, self.name)

    def arguments(self, args: Iterable[object], kwargs: Mapping[str, object]) -> bytes:
        known = len(self._sent)
        try:
            return self._pickle((args, kwargs), f"the arguments of {self.name}")
        except TransferError:
            del self._sent[known:], self._entries[known:]
            raise

    def call(self, arguments: bytes) -> str:
        return self._await + _code("call", [self._entries, self._function, arguments])

    def prepare(self) -> str:
        """Code that loads the function, for `apply` in forks. All arguments must be known."""
        return _code("prepare", [self._entries, self._function])

    def apply(self, arguments: bytes) -> str:
        name, _ = _runtime()
        return f"{self._await}__import__({name!r}).apply({_values.dumps(arguments)!r})"

    def result(self, reply: EvalResult) -> Any:
        """Return the function's value, or raise its exception."""
        for output in reversed(reply.outputs if reply.error and not reply.timed_out else []):
            if error := self._exception(output.get(_guest_calls.RAISED)):
                # The first frame is the code that carried the function.
                frames = re.sub(
                    r'  File "<eval-\d+>", line 1.*\n', "", reply.traceback or "", count=1
                )
                raise error from GuestTracebackError("\n" + frames.rstrip())
        return value_of(reply)

    def _exception(self, described: Any) -> Exception | None:
        """It is built in, or a class that was sent. Nothing of the latter's is run."""
        with suppress(Exception):  # the guest may send anything
            name, args, attributes = _values.loads(described)
            kind = self._sent[name] if isinstance(name, int) else getattr(builtins, name)
            if not issubclass(kind, Exception) or issubclass(kind, StopIteration):
                return None
            if isinstance(name, str):
                built_in: Exception = kind(*args)
                return built_in
            base = next(each for each in kind.__mro__ if each.__module__ == "builtins")
            error: Exception = base.__new__(kind)
            error.args = tuple(args)
            vars(error).update({k: v for k, v in attributes.items() if not hasattr(kind, k)})
            return error
        return None

    def _pickle(self, value: object, what: str, names: Iterable[str] = ()) -> bytes:
        """`names` are those that may be submodules, if the value is a package."""
        parcel = self

        class Pickler(pickle.Pickler):
            def persistent_id(self, part: Any) -> object:
                return None if type(part) in _PLAIN else parcel._reference(part, names)

        with io.BytesIO() as pickled:
            try:
                Pickler(pickled, _PROTOCOL).dump(value)
            except TransferError:
                raise
            except Exception as error:
                raise TransferError(f"cannot send {what}: {error}") from error
            return pickled.getvalue()

    def _reference(self, part: Any, names: Iterable[str]) -> object:
        if isinstance(part, ModuleType):
            return "modules", _with_submodules(part.__name__, set(names))
        # Their pickles do not load in other versions of the libraries.
        if type(part).__module__.partition(".")[0] in ("numpy", "pandas") and not callable(part):
            with suppress(_values.UnsendableError):
                return "value", _values.dumps(part)
        if not isinstance(part, FunctionType | type | _CacheWrapper) or not _is_own(part):
            return None
        if not any(each is part for each in self._sent):
            entry: _sources.Entry = {}
            self._sent.append(part)
            self._entries.append(entry)
            entry.update(
                self._of_class(part) if isinstance(part, type) else self._of_function(part)
            )
        return "definition", next(at for at, each in enumerate(self._sent) if each is part)

    def _of_function(self, part: Any) -> _sources.Entry:
        is_cached = isinstance(part, _CacheWrapper)
        function = part.__wrapped__ if is_cached else part
        entry = _sources.of_function(function)
        # Unlike the function's own code, this has not been rewritten, as pytest does.
        code = _guest_calls.compile_function(entry)
        names = {name for each in _guest_calls.code_objects(code) for name in each.co_names}
        cells = _closure_of(function)
        defaults = function.__defaults__, function.__kwdefaults__
        return entry | {
            "module": str(function.__globals__.get("__name__")),
            "cache": part.cache_parameters() if is_cached else None,
            "defaults": self._pickle(defaults, f"the defaults of {code.co_name}"),
            "globals": self._bindings(
                entry, function.__globals__, _sources.globals_of(code), names
            ),
            "cells": self._bindings(entry, cells, set(cells), names),
        }

    def _of_class(self, kind: type) -> _sources.Entry:
        entry, needed, used = _sources.of_class(kind)
        scope = dict(vars(sys.modules[kind.__module__]))
        for member in vars(kind).values():
            if (
                isinstance(member, FunctionType)
                and member.__code__.co_filename == entry["filename"]
            ):
                scope |= _closure_of(member)
        scope |= {base.__name__: base for base in kind.__bases__ if base.__name__ not in scope}
        scope.pop(kind.__name__, None)
        words = set(re.findall(r"\w+", entry["text"]))
        return entry | {
            "module": kind.__module__,
            "needs": self._bindings(entry, scope, needed, words),
            "globals": self._bindings(entry, scope, used - needed, words),
        }

    def _bindings(
        self, user: _sources.Entry, scope: Mapping[str, Any], wanted: set[str], names: set[str]
    ) -> dict[str, bytes]:
        return {
            name: self._pickle(scope[name], f"{name}, which {user['name']} uses", names)
            for name in sorted(wanted & scope.keys() - {"__builtins__"})
        }


def _closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


def _is_own(definition: Any) -> bool:
    """True unless the guest can be expected to import it."""
    # A wrapper has the name of what it wraps, and the globals of its decorator.
    home = getattr(definition, "__globals__", {}).get("__name__", definition.__module__)
    return "<" in definition.__qualname__ or any(map(_is_own_module, (home, definition.__module__)))


def _is_own_module(name: str) -> bool:
    module = sys.modules.get(name)
    if name == "__main__" or module is None:
        return True
    file = getattr(module, "__file__", None)
    if file is None or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not {"site-packages", "dist-packages"} & set(Path(file).parts)


def _with_submodules(package: str, names: set[str]) -> list[str]:
    """`import a.b` gives the name `a`, and the guest must import `a.b` too."""
    found = [package]
    for name in sorted(names):
        if f"{package}.{name}" in sys.modules:
            found += _with_submodules(f"{package}.{name}", names - {name})
    return found


@cache
def _runtime() -> tuple[str, str]:
    """The name of the guest's module, and code that makes it."""
    source = inspect.getsource(_guest_calls)
    name = "forkd_calls_" + sha256(source.encode()).hexdigest()[:12]
    # The interpreter leaves the frames of its own directory out of tracebacks.
    return name, f"compile({source!r}, '/run/forkd/python/{name}', 'exec')"


def _code(function: str, payload: object) -> str:
    """One expression, which leaves no variable behind."""
    name, code = _runtime()
    modules = "__import__('sys').modules"
    install = f"lambda m: exec({code}, vars(m)) or {modules}.setdefault({name!r}, m)"
    module = f"({modules}.get({name!r}) or ({install})(type(__import__('sys'))({name!r})))"
    return f"{module}.{function}({_values.dumps(payload)!r})"
