"""The requests for a guest's or a volume's files. No I/O."""

import os
from base64 import b64decode
from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePath
from typing import Any
from urllib.parse import urlencode

from forkd._calls import StrPath, given
from forkd._errors import UsageError
from forkd._records import FileEvent, FileInfo, from_json
from forkd._wire import Call, Json


class FileCalls:
    def __init__(self, base: str, user: str | None, service: str | None = None) -> None:
        """`base` is the path of a sandbox or a volume."""
        self._base = base
        self._actor = {"user": user, "service": service}

    def read(self, path: StrPath) -> Call[None]:
        return self.at("GET", "/files", path)

    def write(self, path: StrPath, data: bytes | Iterable[bytes], mode: int | None) -> Call[None]:
        if not (mode is None or (isinstance(mode, int) and 0 <= mode <= 0o7777)):
            raise UsageError(f"the mode {mode!r} is not a number like 0o644")
        octal = None if mode is None else f"{mode:04o}"
        return replace(self.at("PUT", "/files", path, mode=octal), upload=data)

    def stat(self, path: StrPath, follow: bool) -> Call[FileInfo]:
        call = self.at("GET", "/files/stat", path, follow="true" if follow else None)
        return call.then(info_of)

    def at(self, method: str, route: str, path: StrPath, **fields: str | None) -> Call[Any]:
        pairs = given({"path": guest_path(path), **self._actor, **fields})
        try:
            query = urlencode(pairs, errors="surrogateescape")
        except UnicodeError as error:
            raise UsageError(f"{path!r:.200} is not a path: {error}") from None
        return Call(method, f"{self._base}{route}?{query}", long=True)

    def post(self, route: str, body: Json) -> Call[None]:
        body = given({**body, **self._actor})
        return Call("POST", self._base + route, body, long=True)


def event_of(message: Json) -> FileEvent:
    return from_json(FileEvent, _with_exact_path(message))


def info_of(reply: Json) -> FileInfo:
    return from_json(FileInfo, _with_exact_path(reply))


def _with_exact_path(reply: Json) -> Json:
    """A name that is not UTF-8 has surrogates, as from os.listdir, and can be passed back."""
    if not reply.get("path_base64"):
        return reply
    path = b64decode(reply["path_base64"]).decode(errors="surrogateescape")
    return reply | {"path": path, "name": path.rpartition("/")[2]}


def guest_path(path: StrPath) -> str:
    if isinstance(path, PurePath):
        return path.as_posix()  # also on Windows
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not (isinstance(text, str) and text):
        raise UsageError(f"{path!r:.60} is not a path")
    return text
