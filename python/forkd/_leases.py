"""The sandboxes that this process owns: their leases are renewed, and its exit kills them."""

import atexit
import os
import threading
import time
from collections.abc import Hashable, Iterable
from dataclasses import replace
from operator import itemgetter

from forkd import _calls
from forkd._daemon import Daemon
from forkd._errors import DaemonConnectionError, ForkdError
from forkd._sync import transport
from forkd._threads import workers
from forkd._wire import Call, Reply

DEFAULT_LEASE_SECS = 30
_RENEWALS_IN_A_LEASE = 4
_IDS_IN_A_CALL = 1000
# Enough to wait out a pause, and yet a silent daemon cannot keep the interpreter for ever.
_PATIENCE_AT_EXIT_SECS = 120


class _Holder:
    """The sandboxes of one daemon. A thread renews them, so a blocked event loop does no harm."""

    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.key = daemon.place
        self.lease_of: dict[str, float] = {}
        self.changed = threading.Condition(_lock)

    def renew_while_held(self) -> None:
        began = time.monotonic()
        while interval := self._wait_from(began):
            began = time.monotonic()
            with _lock:
                ids = [each for each, lease in self.lease_of.items() if lease]
            for first in range(0, len(ids), _IDS_IN_A_CALL):
                body = {"ids": ids[first : first + _IDS_IN_A_CALL]}
                call = Call("POST", "/v1/sandboxes/renew", body).then(itemgetter("missing"))
                try:
                    release(self.send(call, interval) or ())
                except ForkdError:  # there are more rounds before a lease lapses
                    break

    def _wait_from(self, began: float) -> float | None:
        """Wait until a round is due, and return the interval; or retire if nothing is held."""
        with self.changed:
            while self.lease_of:
                shortest = min(filter(None, self.lease_of.values()), default=DEFAULT_LEASE_SECS)
                interval = shortest / _RENEWALS_IN_A_LEASE
                left = began + interval - time.monotonic()
                if left <= 0:
                    return interval
                self.changed.wait(min(left, threading.TIMEOUT_MAX))
            del _holder_of[self.key]
            return None

    def send(self, call: Call[Reply], patience: float) -> Reply:
        endpoint = self.daemon.known_endpoint()  # no daemon is started for this
        assert endpoint is not None
        return transport.send(endpoint, replace(call, long=False), max(patience, 1))


_lock = threading.RLock()
_holder_of: dict[Hashable, _Holder] = {}


def acquire(daemon: Daemon, ids: Iterable[str], lease_secs: float) -> None:
    with _lock:
        holder = _holder_of.get(daemon.place)
        if holder is None:
            holder = _Holder(daemon)
            _holder_of[holder.key] = holder
            workers.start(holder.renew_while_held)
        holder.lease_of.update(dict.fromkeys(ids, lease_secs))
        holder.changed.notify()


def release(ids: Iterable[str]) -> None:
    """The same sandbox may have been reached by another URL or token, so all holders let go."""
    with _lock:
        for sandbox_id in ids:
            for holder in _holder_of.values():
                holder.lease_of.pop(sandbox_id, None)


@atexit.register
def _kill_all() -> None:
    # One at a time, since no thread can start now.
    for holder in list(_holder_of.values()):
        for sandbox_id in list(holder.lease_of):
            try:
                holder.send(_calls.kill(sandbox_id), _PATIENCE_AT_EXIT_SECS)
            except DaemonConnectionError:
                break
            except ForkdError:
                continue


def _leave_to_the_parent() -> None:
    global _lock
    _lock = threading.RLock()  # a thread that held it was not forked
    _holder_of.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
