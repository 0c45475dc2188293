"""Sends a Call over HTTP, on connections that the process shares."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import httpx

from forkd._asyncio.concurrency import interruptible
from forkd._asyncio.network import Connection, idle_connections
from forkd._endpoint import Endpoint
from forkd._errors import (
    DaemonTimeoutError,
    NotConnectedError,
    ReplyLostError,
    UsageError,
    WaitTimeoutError,
)
from forkd._http import Request
from forkd._route import Route, headers_for, route_to
from forkd._wire import Call, Reply

_MAX_IDLE_CONNECTIONS = 128


async def send(endpoint: Endpoint, call: Call[Reply], patience: float | None) -> Reply:
    """`patience` is how long the daemon may take to connect, and to answer a short call."""
    request = _request(endpoint, call, patience)
    async with _borrow(endpoint, call) as connection:
        status, content = await connection.exchange(request)
    return call.decode(status, content, endpoint.url + call.path)


async def stream(
    endpoint: Endpoint, call: Call[None], patience: float | None
) -> AsyncGenerator[bytes, None]:
    """The chunks of a successful reply."""
    request = _request(endpoint, call, patience)
    async with _borrow(endpoint, call) as connection:
        response = await connection.request(request)
        if not response.is_success:
            call.decode(response.status_code, await response.aread(), endpoint.url + call.path)
        async for chunk in response.aiter_bytes():
            yield chunk


@asynccontextmanager
async def _borrow(endpoint: Endpoint, call: Call[Reply]) -> AsyncIterator[Connection]:
    # httpx's own pool polls all its connections under a lock for every request, which is slow
    # with a large group of sandboxes. So each of these has one, and is lent to one call.
    route = route_to(endpoint)
    idle = await idle_connections(route)
    with _translating(endpoint, call):
        try:
            connection = idle.pop()
        except IndexError:
            connection = _new_connection(route)
        try:
            with interruptible(connection.abort):
                yield connection
        except BaseException:
            await connection.aclose()  # which tells the daemon to give the call up
            raise
    if len(idle) < _MAX_IDLE_CONNECTIONS and not connection.aborted:
        idle.append(connection)
    else:
        await connection.aclose()


def _new_connection(route: Route) -> Connection:
    try:
        return Connection(route)
    except (ImportError, ValueError) as error:
        raise UsageError(f"the proxy in the environment cannot be used: {error}") from error


def _request(endpoint: Endpoint, call: Call[Reply], patience: float | None) -> Request:
    headers = headers_for(endpoint)
    if call.upload is not None:
        headers["Content-Type"] = "application/octet-stream"
    elif call.body is not None:
        headers["Content-Type"] = "application/json"
    if call.key:
        headers["Idempotency-Key"] = call.key
    if call.is_replay_only:
        headers["Idempotent-Replay-Only"] = "true"
    if call.remake_tag:
        headers["Forkd-No-Remake-Wait"] = "true"
    silence = call.silence if call.long else patience
    return Request(call.method, endpoint.url + call.path, headers, call.encode(), patience, silence)


@contextmanager
def _translating(endpoint: Endpoint, call: Call[Reply]) -> Iterator[None]:
    daemon = f"the daemon at {endpoint.url}"
    try:
        yield
    except httpx.InvalidURL as error:
        raise UsageError(f"{endpoint.url + call.path!r:.200} is not a URL: {error}") from error
    except httpx.TimeoutException as error:
        if call.silence is not None and isinstance(error, httpx.ReadTimeout):
            raise WaitTimeoutError(f"nothing happened for {call.silence} s") from None
        raise DaemonTimeoutError(f"{daemon} did not answer in time") from error
    except httpx.ConnectError as error:
        raise NotConnectedError(f"{daemon} cannot be reached: {error}") from error
    except httpx.RequestError as error:
        raise ReplyLostError(f"the connection to {daemon} broke: {error}") from error
