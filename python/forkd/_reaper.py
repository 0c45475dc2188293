"""Kills, when the interpreter exits, the sandboxes that it started and left."""

from __future__ import annotations

import atexit
import os
from dataclasses import replace

from forkd import _calls, _transport
from forkd._client import Client
from forkd._errors import DaemonConnectionError, ForkdError

# Enough to wait out a pause, and yet a silent daemon cannot keep the interpreter for ever.
_PATIENCE_SECS = 120

_client_of: dict[str, Client] = {}


def watch(sandbox_id: str, client: Client) -> None:
    _client_of[sandbox_id] = client


def forget(sandbox_id: str) -> None:
    _client_of.pop(sandbox_id, None)


@atexit.register
def _kill_all() -> None:
    # One at a time, since no thread can start now; and no daemon is started for it.
    unreachable = set()
    for sandbox_id, client in _client_of.copy().items():
        endpoint = client.endpoint()
        if endpoint in unreachable:
            continue
        try:
            _transport.send(endpoint, replace(_calls.kill(sandbox_id), long=False), _PATIENCE_SECS)
        except DaemonConnectionError:
            unreachable.add(endpoint)
        except ForkdError:
            continue


if hasattr(os, "register_at_fork"):
    # They are the parent process's to kill.
    os.register_at_fork(after_in_child=_client_of.clear)
