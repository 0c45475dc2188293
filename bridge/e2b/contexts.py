"""E2B's code contexts, inside the guest's warm interpreter. execution.go reads what it displays.

It runs under the image's own Python, 3.8 or later. Only IPython's syntax needs a package.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import json
import linecache
import os
import shlex
import subprocess
import sys
import textwrap
import traceback
import types
from collections.abc import Iterator
from typing import Any

NOTICE = "application/vnd.forkd.e2b+json"
HOME = "/home/user"
ALIASES = {"": "python", "js": "javascript"}
MAX_CONTEXTS = 64
AWAIT = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
CO_COROUTINE = 0x80
# The loader puts the source of kernel.js here.
KERNEL = ""

display = vars(builtins)["display"]


class RefusalError(Exception):
    """Its arguments are the message, and whether the reason is a missing context."""


def tell(**notice: object) -> None:
    display({NOTICE: notice}, raw=True)


class Context:
    language = ""

    def __init__(self, cwd: str) -> None:
        self.id, self.home = os.urandom(16).hex(), cwd
        self.count, self.cwd = 0, cwd

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.home}

    def reset(self) -> None:
        self.count, self.cwd = 0, self.home

    def run(self, code: str) -> None:
        raise NotImplementedError


class Python(Context):
    language = "python"

    def __init__(self, cwd: str, module: types.ModuleType | None = None) -> None:
        super().__init__(cwd)
        self.module = module or types.ModuleType("__main__")

    def reset(self) -> None:
        super().reset()
        vars(self.module).clear()
        vars(self.module).update(vars(types.ModuleType("__main__")))

    def run(self, code: str) -> None:
        adapt_pillow()
        # So that pickle finds what the cells define.
        usual, sys.modules["__main__"] = sys.modules["__main__"], self.module
        try:
            with contextlib.suppress(OSError):
                os.chdir(self.cwd)
            value = self.evaluate(code)
            if value is not None and not code.rstrip().endswith(";"):
                vars(self.module)["_"] = value
                show_main(value)
        except BaseException as error:
            tell(error=describe(error))
        finally:
            sys.modules["__main__"] = usual
            with contextlib.suppress(OSError):
                self.cwd = os.getcwd()

    def evaluate(self, code: str) -> Any:
        name = f"<cell-{self.id[:6]}-{self.count}>"
        source, tree = self.parse(code, name)
        linecache.cache[name] = (len(source), None, source.splitlines(True), name)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        parts = [compile(tree, name, "exec", AWAIT, dont_inherit=True)]
        if isinstance(last, ast.Expr):
            parts.append(
                compile(ast.Expression(last.value), name, "eval", AWAIT, dont_inherit=True)
            )
        value = None
        for part in parts:
            value = eval(part, vars(self.module))
            if part.co_flags & CO_COROUTINE:
                value = __import__("asyncio").run(value)
        return value

    def parse(self, code: str, name: str) -> tuple[str, Any]:
        """Plain Python never waits for IPython."""
        flags = ast.PyCF_ONLY_AST | AWAIT
        # Dedenting would also change the lines within a string.
        source = textwrap.dedent(code) if code.lstrip("\r\n")[:1] in (" ", "\t") else code
        with contextlib.suppress(SyntaxError):
            if "get_ipython" not in source:
                return source, compile(source, name, "exec", flags, dont_inherit=True)
        with contextlib.suppress(ImportError):
            source = shell_for(self.module).transform_cell(code)
        return source, compile(source, name, "exec", flags, dont_inherit=True)


def shell_for(module: types.ModuleType) -> Any:
    """IPython's magics and shell escapes, acting on a context's variables."""
    base: Any = __import__("IPython.core.interactiveshell").InteractiveShell
    if not base.initialized():

        def system(shell: Any, command: str) -> None:
            command = shell.var_expand(command, depth=1)
            shell.user_ns["_exit_code"] = subprocess.call(command, shell=True, executable="bash")

        # The interpreter shows figures by itself.
        methods: dict[str, Any] = {"system": system, "enable_gui": lambda *_, **__: None}
        methods["enable_matplotlib"] = lambda *_, **__: (None, "agg")
        config = __import__("traitlets.config").config.Config(HistoryManager={"enabled": False})
        kind: Any = type("Shell", (base,), methods)
        kind.instance(config=config, colors="NoColor", user_module=types.ModuleType("forkd_shell"))
        vars(builtins)["display"] = display
    shell = base.instance()
    shell.user_module, shell.user_ns = module, vars(module)
    shell.user_ns.setdefault("_dh", [])
    shell.user_ns["get_ipython"] = lambda: shell
    return shell


def show_main(value: Any) -> None:
    forms = {}
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame):
            table = json.loads(value.to_json(orient="split", date_format="iso"))
            columns = enumerate(table["columns"])
            forms["data"] = {str(name): [row[i] for row in table["data"]] for i, name in columns}
        elif isinstance(value, (dict, list)):
            forms["json"] = json.loads(json.dumps(value, allow_nan=False))
    tell(main=forms)
    display(value)


def describe(error: BaseException) -> dict[str, str]:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    return {"name": type(error).__name__, "value": str(error), "traceback": trace}


def adapt_pillow() -> None:
    """On E2B a picture that is shown, or saved under a name, is a result."""
    picture: Any = getattr(sys.modules.get("PIL.Image"), "Image", None)
    if picture is None or hasattr(picture.save, "plain"):
        return

    def save(image: Any, fp: Any, *args: Any, **options: Any) -> None:
        plain(image, fp, *args, **options)
        if isinstance(fp, str):
            display(image)

    plain = vars(save)["plain"] = picture.save
    picture.save, picture.show = save, lambda image, *_, **__: display(image)


class Program(Context):
    """Another program, which prints to the interpreter's own streams and answers in JSON."""

    process: subprocess.Popen[str] | None = None

    def command(self, answers: int) -> list[str]:
        raise NotImplementedError

    def request(self, code: str) -> str:
        raise NotImplementedError

    def reset(self) -> None:
        super().reset()
        self.stop()

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.replies.close()
        self.process = None

    def start(self) -> subprocess.Popen[str]:
        ours, theirs = os.pipe()
        try:
            options: dict[str, Any] = {"stdin": subprocess.PIPE, "encoding": "utf-8"}
            process = subprocess.Popen(
                self.command(theirs), cwd=self.home, pass_fds=[theirs], **options
            )
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        self.replies, self.env = os.fdopen(ours, encoding="utf-8"), dict(os.environ)
        return process

    def run(self, code: str) -> None:
        try:
            self.process = self.process or self.start()
            print(self.request(code), end="", file=self.process.stdin, flush=True)
            self.env, line = dict(os.environ), self.replies.readline()
            if not line:
                raise ChildProcessError(f"{self.language} has ended, and its variables are lost")
        except BaseException as error:
            self.stop()
            tell(error=describe(error))
            return
        reply = json.loads(line)
        if "error" in reply:
            tell(error=reply["error"])
        elif reply.get("status"):
            tell(error={"name": "ExitStatus", "value": str(reply["status"]), "traceback": ""})
        elif "text" in reply:
            tell(main={})
            display({"text/plain": reply["text"]}, raw=True)


class JavaScript(Program):
    language = "javascript"

    def command(self, answers: int) -> list[str]:
        return ["node", "--eval", KERNEL, str(answers)]

    def request(self, code: str) -> str:
        return json.dumps({"code": code, "env": dict(os.environ)}) + "\n"


class Bash(Program):
    language = "bash"

    def command(self, answers: int) -> list[str]:
        # The inner loop is for a cell's own `break`. What it starts must not hold the pipes.
        cell = f'for _ in 1; do eval "$forkd_cell" </dev/null {answers}>&-; done'
        answer = f'echo "{{\\"status\\": $?}}" >&{answers}'
        return ["bash", "-c", f"while IFS= read -rd '' forkd_cell; do {cell}; {answer}; done"]

    def request(self, code: str) -> str:
        gone, changed = self.env.keys() - os.environ.keys(), os.environ.items() - self.env.items()
        steps = [["unset", name] for name in gone] + [["export", "=".join(e)] for e in changed]
        return "".join(shlex.join(step) + "; " for step in steps) + code.replace("\0", "") + "\0"


KINDS: dict[str, type[Context]] = {"python": Python, "javascript": JavaScript, "bash": Bash}
start = HOME if os.path.isdir(HOME) else os.getcwd()
defaults = {"python": Python(start, sys.modules["__main__"]), "javascript": JavaScript(start)}
contexts = {each.id: each for each in defaults.values()}
defaults["bash"] = Bash(start)  # which is listed once it has been used


def language_of(request: dict[str, Any]) -> str:
    named = request["language"].lower().strip()
    if (language := ALIASES.get(named, named)) in KINDS:
        return language
    message = f"forkd does not support the language {request['language']!r}"
    raise RefusalError(message + ": it has python, javascript and bash", False)


def context_of(request: dict[str, Any]) -> Context:
    if not request["id"]:
        default = defaults[language_of(request)]
        return contexts.setdefault(default.id, default)
    if request["id"] not in contexts:
        raise RefusalError(f"context {request['id']} not found", True)
    return contexts[request["id"]]


def create(request: dict[str, Any]) -> Context:
    cwd = os.path.join(start, request["cwd"]) if request["cwd"] else start
    if not os.path.isdir(cwd):
        raise RefusalError(f"cwd: {cwd} is not a directory", False)
    if len(contexts) >= MAX_CONTEXTS:
        raise RefusalError(f"the sandbox has its limit of {MAX_CONTEXTS} contexts", False)
    context = KINDS[language_of(request)](cwd)
    return contexts.setdefault(context.id, context)


@contextlib.contextmanager
def environment(overlay: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in overlay}
    os.environ.update(overlay)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def serve(text: str) -> None:
    request = json.loads(text)
    try:
        if request["op"] == "list":
            return tell(answer=[each.describe() for each in contexts.values()])
        if request["op"] == "create":
            return tell(answer=create(request).describe())
        context = context_of(request)
    except RefusalError as refusal:
        return tell(refusal={"message": refusal.args[0], "missing": refusal.args[1]})
    if request["op"] == "run":
        context.count += 1
        tell(started={"context": context.id, "count": context.count})
        with environment(request["env"]):
            return context.run(request["code"])
    context.reset()
    if request["op"] == "remove":
        del contexts[context.id]
    return tell(answer={})
