"""One HTTP request, whichever library sends it."""

from collections.abc import Iterable
from typing import NamedTuple

import httpx


class Request(NamedTuple):
    method: str
    url: str
    headers: dict[str, str]
    content: bytes | Iterable[bytes]
    connect_secs: float | None
    silence_secs: float | None

    def for_httpx(self) -> httpx.Request:
        timeout = httpx.Timeout(self.silence_secs, connect=self.connect_secs)
        return httpx.Request(
            self.method,
            self.url,
            headers=self.headers,
            content=self.content,
            extensions={"timeout": timeout.as_dict()},
        )
