"""The daemon on this machine, which the `forkd` program finds, starts and sets up."""

import json
import os
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from forkd._endpoint import DEFAULT_URL, Endpoint, read_token
from forkd._errors import DaemonConnectionError, ForkdError, SetupError
from forkd._program import find_program, run_program
from forkd._sync import transport
from forkd._wire import Call

_PREFIX = "FORKD_"
_HEALTH_TIMEOUT_SECS = 2
_NO_DAEMON = """\
there is no daemon to call: FORKD_URL is not set, and this installation is the client alone.
Sandboxes run on Linux (x86-64). Install forkd on such a host, run `forkd start` there, and here:
    ssh -N -L 8889:127.0.0.1:8889 HOST
    FORKD_URL=http://127.0.0.1:8889
    FORKD_TOKEN=<the file "token" in the host's data directory>"""


class LocalDaemon:
    """Remembers where the daemon of one set of FORKD_* variables listens."""

    def __init__(self, settings: frozenset[tuple[str, str]]) -> None:
        self._settings = dict(settings)
        self.known_endpoint: Endpoint | None = None
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def endpoint(self, refused: Endpoint | None = None) -> Endpoint:
        """Find or start the daemon, unless it is known at another address than `refused`."""
        with self._lock:
            if self.known_endpoint is None or self.known_endpoint is refused:
                self.known_endpoint = self._locate()
            return self.known_endpoint

    def prepare(self, args: Sequence[str]) -> None:
        program = find_program()
        if program is None:
            raise SetupError("the forkd program is no longer installed")
        run_program(program, args, self._environment())

    def _locate(self) -> Endpoint:
        token = self._settings.get("FORKD_TOKEN")
        program = find_program()
        if program is None:
            return _tunnelled_endpoint(token)
        output = run_program(program, ["start", "--json"], self._environment())
        try:
            found = json.loads(output)
            url, owned = found["url"], "token_file" in found
            token = token or read_token(Path(found["token_file"]))
        except (LookupError, OSError, TypeError, ValueError) as error:
            raise SetupError(f"cannot use the answer of `{program} start`: {error}") from error
        return Endpoint(url, token, owned=owned)

    def _environment(self) -> dict[str, str]:
        others = {name: text for name, text in os.environ.items() if not name.startswith(_PREFIX)}
        return others | self._settings

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()  # the thread that held it was not forked


_daemon_of = cache(LocalDaemon)


def local_daemon(token: str | None) -> LocalDaemon:
    """The daemon that the environment describes now. Nothing is started yet."""
    settings = {name: os.environ[name] for name in os.environ if name.startswith(_PREFIX)}
    settings["FORKD_TOKEN"] = token or ""
    return _daemon_of(frozenset(settings.items()))


def _tunnelled_endpoint(token: str | None) -> Endpoint:
    if not token:
        raise DaemonConnectionError(_NO_DAEMON)
    try:
        transport.send(Endpoint(DEFAULT_URL), Call("GET", "/healthz"), _HEALTH_TIMEOUT_SECS)
    except ForkdError as error:
        raise DaemonConnectionError(_NO_DAEMON) from error
    return Endpoint(DEFAULT_URL, token)
