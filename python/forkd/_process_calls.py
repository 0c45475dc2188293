"""The requests that run commands and code, and their results. No I/O."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from typing import Any

from forkd._calls import Command, StrPath, given, sandbox_path
from forkd._errors import UsageError
from forkd._records import ProcessInfo, from_json
from forkd._results import CommandResult, EvalResult, Output
from forkd._wire import Call, Json

CANNOT_RUN = 126
_BASH_OR_SH = 'command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"'


def shell_status(exit_code: int) -> int:
    """What a shell would report, which is 128 + N after signal N."""
    return exit_code if exit_code >= 0 else 128 - exit_code


def args_of(command: Command) -> list[StrPath]:
    if isinstance(command, str):
        return ["/bin/sh", "-c", _BASH_OR_SH, "sh", command]
    return _listed(command)


def execute(sandbox_id: str, args: Sequence[StrPath], timeout: float, **fields: Any) -> Call[Json]:
    body = given({"args": _listed(args), "timeout_secs": timeout, **fields})
    return Call("POST", sandbox_path(sandbox_id) + "/exec", body, long=True, is_repeatable=True)


def evaluate(sandbox_id: str, code: str, timeout: float, **fields: Any) -> Call[Json]:
    body = given({"code": code, "timeout_secs": timeout, **fields})
    return Call("POST", sandbox_path(sandbox_id) + "/eval", body, long=True, is_repeatable=True)


def run_command(
    sandbox_id: str, command: Command, timeout: float, stdin: bytes | None, **fields: Any
) -> Call[CommandResult]:
    fields.update(encoding="base64", stdin=b64encode(stdin).decode() if stdin else None)
    return execute(sandbox_id, args_of(command), timeout, **fields).then(
        lambda reply: command_result(reply, b64decode(reply["stdout"]), b64decode(reply["stderr"]))
    )


def command_result(ending: Json, stdout: bytes, stderr: bytes) -> CommandResult:
    exact = {"stdout": stdout, "stderr": stderr}
    texts = {name: data.decode(errors="replace") for name, data in exact.items()}
    result = from_json(CommandResult, ending | texts)
    result._exact = {name: data for name, data in exact.items() if "\ufffd" in texts[name]}
    return result


def eval_result(reply: Json) -> EvalResult:
    outputs = [Output(each) for each in reply.get("outputs") or ()]
    return from_json(EvalResult, reply | {"outputs": outputs})


def terminal(size: bool | tuple[int, int]) -> Json | None:
    match size:
        case False | None:
            return None
        case True:
            return {"cols": 80, "rows": 24}
        case (cols, rows):
            return {"cols": cols, "rows": rows}
    raise UsageError(f"pty is {size!r:.60}, and must be True or (cols, rows)")


def process_info(reply: Mapping[str, Any]) -> ProcessInfo:
    ending = reply.get("exit") or {}
    return from_json(ProcessInfo, {**reply, "exit_code": ending.get("exit_code")})


def _listed(args: Sequence[StrPath]) -> list[StrPath]:
    if isinstance(args, str | bytes) or not hasattr(args, "__iter__"):
        raise UsageError(f"{args!r:.60} is not a list of arguments")
    return list(args)
