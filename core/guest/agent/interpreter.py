"""The warm interpreter: runs the code that forkd-agent sends, in one lasting namespace.

It runs under the image's own Python, 3.8 or later, so it uses the standard library alone.
python.go is the other end of its two pipes. Each child pays anew for whatever a call
runs, so plain code must not pass through the modules for awaiting and display.
"""

from __future__ import annotations

import ast
import builtins
import gc
import importlib.machinery
import linecache
import os
import signal
import sys
import threading
import types
from typing import Any

import forkd_display
import forkd_errors
import forkd_hooks
import forkd_loop
import forkd_renewal
import forkd_values  # type: ignore[import-not-found]

REQUESTS, REPLIES = 3, 4
GUEST_MODULES = "/run/forkd/lib"
HEADER_SIZE = 5
MAX_MESSAGE = 64 << 10
AWAIT = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
CO_COROUTINE = 0x80
# Their values have no rich forms.
PLAIN_MODULES = ("builtins", "numpy")


def read_exactly(size: int) -> bytes:
    parts = []
    while size:
        part = os.read(REQUESTS, size)
        if not part:
            os._exit(0)
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def encode(kind: bytes, text: str) -> bytes:
    data = text.encode("utf-8", "backslashreplace")
    pieces = (data[at : at + MAX_MESSAGE] for at in range(0, len(data) or 1, MAX_MESSAGE))
    return b"".join(kind + len(piece).to_bytes(4, "little") + piece for piece in pieces)


def send(messages: bytes) -> None:
    unsent = memoryview(messages)
    while unsent:
        unsent = unsent[os.write(REPLIES, unsent) :]


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except Exception:  # the code closed or replaced it
            continue


def compile_cell(source: str, name: str) -> list[types.CodeType]:
    """Compile the statements, and a final expression on its own, so that it has a value."""
    if "\n" not in source.rstrip():
        try:  # this spares the common case a syntax tree
            return [compile(source, name, "eval", AWAIT, dont_inherit=True)]
        except SyntaxError:
            pass
    tree = compile(source, name, "exec", ast.PyCF_ONLY_AST | AWAIT, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    parts = [compile(tree, name, "exec", AWAIT, dont_inherit=True)] if tree.body else []
    if isinstance(last, ast.Expr):
        parts.append(compile(ast.Expression(last.value), name, "eval", AWAIT, dont_inherit=True))
    return parts


async def evaluate_awaiting(parts: list[types.CodeType], namespace: dict[str, Any]) -> Any:
    value = None
    for part in parts:
        value = eval(part, namespace)
        if part.co_flags & CO_COROUTINE:
            value = await value
    return value


class Interpreter:
    def __init__(self) -> None:
        # A real __main__, so that pickle and multiprocessing find what the user defines.
        self.module = types.ModuleType("__main__")
        self.pid = os.getpid()
        self.environment = dict(os.environ)
        self.cells = 0
        self.running = False
        self.renewal = forkd_renewal.Renewal()
        self.loop = forkd_loop.Loop()
        self.display = forkd_display.Display(self.send_display)
        # Any thread may display. Messages must stay whole, and within their call.
        self.sending = threading.RLock()
        self.in_call = False
        self.held_interrupts: int | None = None

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self.on_interrupt)
        self.renewal.install()
        version = self.import_numpy()
        self.import_forkd()
        self.adapt_libraries()
        sys.modules["__forkd_interpreter__"] = sys.modules["__main__"]
        sys.modules["__main__"] = self.module
        sys.argv[:], sys.path[0] = [""], ""
        # A collection that visited these objects would copy their pages in every child.
        gc.freeze()
        send(encode(b"y", version))
        while True:
            if self.loop.used:
                self.run_tasks()
            header = read_exactly(HEADER_SIZE)
            text = read_exactly(int.from_bytes(header[1:], "little")).decode()
            if header[:1] in (b"c", b"v"):
                self.in_call = True
                reply = self.run(text, as_value=header[:1] == b"v")
                with self.sending:
                    self.in_call = False
                    send(reply)
            elif header[:1] == b"e":
                self.update_environment(text)
            elif header[:1] == b"w":
                self.change_directory(text)
            else:
                self.renew(ord(text))

    def import_numpy(self) -> str:
        try:
            numpy = __import__("numpy.random")
        except ImportError:
            return ""
        vars(self.module).update(numpy=numpy, np=numpy)
        return str(numpy.__version__)

    def import_forkd(self) -> None:
        """The guest's own module comes last, so that an installed client keeps its name."""
        sys.path.append(GUEST_MODULES)
        found = importlib.machinery.PathFinder.find_spec("forkd")
        if found and found.origin == f"{GUEST_MODULES}/forkd.py":
            vars(self.module)["forkd"] = __import__("forkd")

    def adapt_libraries(self) -> None:
        vars(builtins)["display"] = self.display.display
        forkd_hooks.ImportHooks(
            {
                "asyncio": self.loop.adapt,
                "tempfile": forkd_renewal.adapt_tempfile,
                "matplotlib.pyplot": self.display.adapt_pyplot,
                "IPython.core.display_functions": self.display.adapt_ipython,
                "IPython.core.display": self.display.adapt_ipython,
            }
        ).install()

    def run_tasks(self) -> None:
        """Until the next request. If a task never yields, that request's timeout interrupts it."""
        while True:
            try:
                try:
                    self.running = True
                    return self.loop.run_until_readable(REQUESTS)
                finally:
                    self.running = False
            except KeyboardInterrupt:
                continue
            except Exception:  # the user's code runs the loop itself, in a thread
                self.loop.used = False
                return None

    def send_display(self, line: str) -> bool:
        if os.getpid() != self.pid:
            return False
        flush_streams()
        holding = forkd_loop.on_main_thread()
        with self.sending:
            if holding:
                self.held_interrupts = 0
            if self.in_call:
                send(encode(b"o", line))
            if holding:
                held, self.held_interrupts = self.held_interrupts, None
                if held:
                    raise KeyboardInterrupt
        return True

    def on_interrupt(self, *_: object) -> None:
        if self.held_interrupts is not None:
            self.held_interrupts += 1
        elif self.running:
            raise KeyboardInterrupt

    def renew(self, kind: int) -> None:
        """If a hook of the user's hangs, the next request's timeout interrupts it."""
        try:
            try:
                self.running = True
                self.renewal.on_message(kind)
            finally:
                self.running = False
        except KeyboardInterrupt:
            pass

    def update_environment(self, entries: str) -> None:
        """Apply what the host changed, and keep what the user's code set."""
        wanted = dict(entry.split("=", 1) for entry in entries.split("\0"))
        for name, value in self.environment.items():
            if name not in wanted and os.environ.get(name) == value:
                del os.environ[name]
        for name, value in wanted.items():
            if self.environment.get(name) != value:
                os.environ[name] = value
        self.environment = wanted

    def change_directory(self, directory: str) -> None:
        try:
            os.chdir(directory)
        except OSError as error:
            print(f"forkd: {error}", file=sys.stderr)

    def run(self, source: str, as_value: bool) -> bytes:
        try:
            try:
                self.running = True
                text = self.run_and_show(source, as_value)
            finally:
                self.running = False
            reply = encode(b"d", "n") if text is None else encode(b"r", text) + encode(b"d", "v")
        except BaseException as error:
            summary, trace = forkd_errors.summary(error), forkd_errors.trace(error)
            reply = encode(b"x", summary) + encode(b"t", trace) + encode(b"d", "x")
        flush_streams()
        if os.getpid() != self.pid:  # the code forked, and this is the copy
            os._exit(0)
        return reply

    def run_and_show(self, source: str, as_value: bool) -> str | None:
        """Return the repr of the code's value, and display that and its figures."""
        try:
            value = self.execute(source)
            if value is None:
                return None
            if as_value:
                return str(forkd_values.dumps(value))
            text = repr(value)
            if type(value).__module__ not in PLAIN_MODULES:
                self.display.result(value, text)
            return text
        except KeyboardInterrupt:  # there is no time left to draw
            self.display.close_figures()
            raise
        finally:
            if self.display.pyplot is not None:
                self.display.show_figures()

    def execute(self, source: str) -> Any:
        self.cells += 1
        name = f"<eval-{self.cells}>"
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        parts, namespace, value = compile_cell(source, name), vars(self.module), None
        if parts and (parts[0].co_flags | parts[-1].co_flags) & CO_COROUTINE:
            return self.loop.complete(evaluate_awaiting(parts, namespace))
        for part in parts:
            value = eval(part, namespace)
        return value


if __name__ == "__main__":
    os.set_inheritable(REQUESTS, False)
    os.set_inheritable(REPLIES, False)
    # Lines reach the agent as they are printed, and survive a kill.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    Interpreter().serve()
