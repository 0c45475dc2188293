"""forkd inside a sandbox: fork the whole machine, and queue what must happen only if it wins.

It runs under the image's own Python, 3.8 or later, so it uses the standard library alone.
"""

from __future__ import annotations

import binascii
import json as _json
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

__all__ = ["ForkdError", "Result", "exit", "fork", "outbox", "wait"]

_SOCKET = "/run/forkd/socket"


class ForkdError(Exception):
    """The sandbox's agent or its daemon has refused."""


class Result(NamedTuple):
    """What a child came to. `error` is None if it went well."""

    index: int  # type: ignore[assignment]
    id: str
    value: Any
    error: str | None


def fork(n: int = 1) -> int:
    """Fork the sandbox. Return 0 here, and 1 to `n` in the children."""
    return int(_call("fork", n=n))


def exit(value: Any = None, *, error: str | None = None) -> NoReturn:
    """In a child, give the parent a result that JSON can hold, and go no further."""
    _call("exit", value=value, error=error and error[:1000])
    raise SystemExit


def wait(timeout: float | None = None) -> list[Result]:
    """Return the results of all children that have not been waited for, and end them."""
    return [Result(**each) for each in _call("wait", timeout=timeout)]


class _Outbox:
    """Holds actions until the caller releases them. Each method returns the idempotency key."""

    def message(self, value: Any) -> str:
        """Queue anything that JSON can hold, for the caller."""
        return str(_call("message", value=value))

    def request(
        self,
        method: str,
        url: str,
        body: bytes | str = b"",
        *,
        json: Any = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """Queue an HTTP request. `json` takes the place of the body."""
        sent = {name.title(): value for name, value in (headers or {}).items()}
        if json is not None:
            body = _encode(json)
            sent.setdefault("Content-Type", "application/json")
        data = binascii.b2a_base64(body.encode() if isinstance(body, str) else body).decode()
        return str(_call("request", method=method.upper(), url=url, headers=sent, body=data))

    def post(
        self,
        url: str,
        body: bytes | str = b"",
        *,
        json: Any = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        return self.request("POST", url, body, json=json, headers=headers)


outbox = _Outbox()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's and torch's
        return value.tolist()
    raise TypeError(f"{value!r:.60} is not text, a number, a list or a mapping")


def _encode(value: Any) -> bytes:
    return _json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain).encode()


def _call(op: str, **fields: Any) -> Any:
    request = _encode({"op": op, **fields})
    with socket.socket(socket.AF_UNIX) as agent, agent.makefile("rb") as replies:
        agent.settimeout(None)
        agent.connect(_SOCKET)
        try:  # noqa: SIM105
            agent.sendall(request)
        except BrokenPipeError:  # the reply says why
            pass
        line = replies.readline()
    reply = _json.loads(line) if line else {"error": "the sandbox's agent has ended"}
    if reply.get("error"):
        raise ForkdError(reply["error"])
    return reply["value"]
