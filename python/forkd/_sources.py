"""Finds the source of a function or a class. Bytecode would run on one version of Python only."""

import __future__

import ast
import dis
import inspect
import linecache
import marshal
import sys
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from forkd._guest_calls import code_objects, compile_function

Entry = dict[str, Any]
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


def of_function(function: FunctionType) -> Entry:
    """One that has no source, as in `python -c`, goes as bytecode."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    entry = {
        "name": code.co_name,
        "free": list(code.co_freevars),
        "filename": code.co_filename,
        "flags": _LAZY_ANNOTATIONS,
    }
    nodes = _definitions(source).get((code.co_name, code.co_firstlineno), [])
    found = [entry | _text_of(node, source) for node in nodes]
    # Lambdas may share a line. Their bytecode can depend on the module, so that comes last.
    for trait in (_shape, lambda each: each.co_code):
        if len({each["text"] for each in found}) > 1:
            found = [each for each in found if trait(compile_function(each)) == trait(code)]
    if len({each["text"] for each in found}) == 1:
        return found[0]
    bytecode = {"code": marshal.dumps(code), "python": sys.implementation.cache_tag}
    return entry | bytecode | {"text": "", "line": 1}


def of_class(kind: type) -> tuple[Entry, set[str], set[str]]:
    """Also return the names that defining it needs, and all that it has."""
    try:
        lines, line = inspect.getsourcelines(kind)
    except (OSError, TypeError):
        raise TypeError(f"the class {kind.__name__} has no source: define it in a file") from None
    text = "".join(lines)
    module = vars(sys.modules[kind.__module__])
    flags = _LAZY_ANNOTATIONS if module.get("annotations") is __future__.annotations else 0
    tree = ast.parse(f"if 1:\n{text}" if text[0].isspace() else text)
    names = _names_in(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = []
    where = {"filename": inspect.getfile(kind), "line": line}
    return {"name": kind.__name__, "text": text, "flags": flags, **where}, _names_in(tree), names


def globals_of(code: CodeType) -> set[str]:
    return {
        instruction.argval
        for each in code_objects(code)
        for instruction in dis.get_instructions(each)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _shape(code: CodeType) -> object:
    constants = [_shape(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return code.co_names, code.co_varnames, code.co_freevars, constants


@lru_cache(16)
def _definitions(source: str) -> dict[tuple[str, int], list[_Function]]:
    """By the name and the first line that their code objects have."""
    found: dict[tuple[str, int], list[_Function]] = {}
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file has changed since its import
        return found
    for node in ast.walk(tree):
        if isinstance(node, _Function):
            first = [*getattr(node, "decorator_list", ()), node][0]
            found.setdefault((getattr(node, "name", "<lambda>"), first.lineno), []).append(node)
    return found


def _text_of(node: _Function, source: str) -> Entry:
    text = ast.get_source_segment(source, node, padded=not isinstance(node, ast.Lambda))
    return {"text": f"({text})" if isinstance(node, ast.Lambda) else text, "line": node.lineno}
