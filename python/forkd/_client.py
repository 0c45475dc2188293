"""Takes calls to the right daemon, and gets a local one ready when a call needs it."""

from __future__ import annotations

from forkd import _transport
from forkd._endpoint import Endpoint, named_endpoint, setting
from forkd._errors import ConflictError, NotFoundError
from forkd._local import LocalDaemon, local_daemon
from forkd._wire import Call, Reply

DEFAULT_PATIENCE_SECS = 60.0


class Client:
    """Safe for threads. Making one starts nothing."""

    def __init__(
        self, url: str | None, token: str | None, patience: float | None = DEFAULT_PATIENCE_SECS
    ) -> None:
        self.url = setting("FORKD_URL", url)
        self.token = setting("FORKD_TOKEN", token)
        self.patience = patience
        self._daemon: Endpoint | LocalDaemon = (
            named_endpoint(self.url, self.token) if self.url else local_daemon(self.token)
        )

    def endpoint(self) -> Endpoint:
        if isinstance(self._daemon, LocalDaemon):
            return self._daemon.endpoint()
        if self._daemon.token is None:  # a daemon that started since may have written one
            self._daemon = named_endpoint(self._daemon.url, None)
        return self._daemon

    def send(self, call: Call[Reply]) -> Reply:
        daemon = self._daemon
        if not isinstance(daemon, LocalDaemon):
            return _transport.send(self.endpoint(), call, self.patience)
        try:
            return self._send_locally(daemon, call)
        except (NotFoundError, ConflictError):
            if not (call.first_use and daemon.endpoint().owned):
                raise
        daemon.prepare(call.first_use)
        return self._send_locally(daemon, call)

    def _send_locally(self, daemon: LocalDaemon, call: Call[Reply]) -> Reply:
        endpoint = daemon.endpoint()
        try:
            return _transport.send(endpoint, call, self.patience)
        except _transport.NotConnectedError:
            pass
        return _transport.send(daemon.endpoint(refused=endpoint), call, self.patience)
