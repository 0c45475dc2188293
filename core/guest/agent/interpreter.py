"""The warm interpreter: runs the code that forkd-agent sends, in one lasting namespace.

It runs under whatever Python 3 the image has, so it uses the standard library alone.
python.go is the other end of its two pipes.
"""

from __future__ import annotations

import ast
import gc
import linecache
import os
import random
import signal
import sys
import traceback
import types
from typing import Any

REQUESTS, REPLIES = 3, 4
HEADER_SIZE = 5
MAX_MESSAGE = 64 << 10
RESEED_SIGNAL = 63
TWISTER_WORDS = 624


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


def reseed() -> None:
    """Draw new seeds from the kernel, which the agent has reseeded already."""
    random.seed()
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None:
        try:
            # Setting the whole state runs a fraction of the code that seed() does.
            key = memoryview(os.urandom(4 * TWISTER_WORDS)).cast("I")
            numpy_random.set_state(("MT19937", key, TWISTER_WORDS, 0, 0.0))
        except (TypeError, ValueError):  # another generator was put in its place
            numpy_random.seed()
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.manual_seed(int.from_bytes(os.urandom(8), "little"))


def describe(error: BaseException) -> bytes:
    """Encode an exception, with the frames of this file left out."""
    report = traceback.TracebackException(type(error), error, error.__traceback__)
    report.stack[:] = [frame for frame in report.stack if frame.filename != __file__]
    try:
        message = str(error)
    except Exception:
        message = "<its str() failed>"
    summary = type(error).__name__ + (": " + message if message else "")
    return encode(b"x", summary) + encode(b"t", "".join(report.format()))


def compile_expression(source: str, name: str) -> types.CodeType | None:
    """Compile a one-line expression directly, which spares the common case a syntax tree."""
    if "\n" in source.rstrip():
        return None
    try:
        return compile(source, name, "eval", dont_inherit=True)
    except SyntaxError:
        return None


class Interpreter:
    def __init__(self) -> None:
        # A real __main__, so that pickle and multiprocessing find what the user defines.
        self.module = types.ModuleType("__main__")
        self.pid = os.getpid()
        self.environment = dict(os.environ)
        self.cells = 0
        self.running = False
        self.reseeded_by_signal = False

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self.on_interrupt)
        signal.signal(RESEED_SIGNAL, self.on_reseed_signal)
        version = self.import_numpy()
        sys.modules["__forkd_interpreter__"] = sys.modules["__main__"]
        sys.modules["__main__"] = self.module
        sys.argv[:], sys.path[0] = [""], ""
        # A collection that visited these objects would copy their pages in every child.
        gc.freeze()
        send(encode(b"y", version))
        while True:
            header = read_exactly(HEADER_SIZE)
            text = read_exactly(int.from_bytes(header[1:], "little")).decode()
            if header[:1] == b"c":
                send(self.run(text))
            elif header[:1] == b"e":
                self.update_environment(text)
            elif self.reseeded_by_signal:
                self.reseeded_by_signal = False
            else:
                self.reseed_quietly()

    def import_numpy(self) -> str:
        try:
            numpy = __import__("numpy.random")
        except ImportError:
            return ""
        vars(self.module).update(numpy=numpy, np=numpy)
        return str(numpy.__version__)

    def on_interrupt(self, *_: object) -> None:
        if self.running:
            raise KeyboardInterrupt

    def on_reseed_signal(self, *_: object) -> None:
        self.reseed_quietly()
        self.reseeded_by_signal = True

    def reseed_quietly(self) -> None:
        try:
            reseed()
        except Exception:  # a module that is half imported, or the user's own "torch"
            traceback.print_exc()

    def update_environment(self, entries: str) -> None:
        """Apply what the host changed, and keep what the user's code set."""
        wanted = dict(entry.split("=", 1) for entry in entries.split("\0"))
        for name, value in wanted.items():
            if self.environment.get(name) != value:
                os.environ[name] = value
        self.environment = wanted

    def run(self, source: str) -> bytes:
        try:
            try:
                self.running = True
                value = self.execute(source)
                text = None if value is None else repr(value)
            finally:
                self.running = False
            reply = encode(b"d", "n") if text is None else encode(b"r", text) + encode(b"d", "v")
        except BaseException as error:
            reply = describe(error) + encode(b"d", "x")
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except Exception:  # the code closed or replaced it
                continue
        if os.getpid() != self.pid:  # the code forked, and this is the copy
            os._exit(0)
        return reply

    def execute(self, source: str) -> Any:
        """Run the statements, and return the value of the last if it is an expression."""
        self.cells += 1
        name = f"<eval-{self.cells}>"
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        namespace = vars(self.module)
        expression = compile_expression(source, name)
        if expression is not None:
            return eval(expression, namespace)
        tree = compile(source, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        if tree.body:
            exec(compile(tree, name, "exec", dont_inherit=True), namespace)
        if not isinstance(last, ast.Expr):
            return None
        return eval(compile(ast.Expression(last.value), name, "eval", dont_inherit=True), namespace)


if __name__ == "__main__":
    os.set_inheritable(REQUESTS, False)
    os.set_inheritable(REPLIES, False)
    # Lines reach the agent as they are printed, and survive a kill.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    Interpreter().serve()
