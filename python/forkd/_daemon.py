"""The daemon that a client's arguments and environment name."""

from forkd._endpoint import Endpoint, named_endpoint, setting
from forkd._local import LocalDaemon, local_daemon


class Daemon:
    """Safe for threads. Making one starts nothing."""

    def __init__(self, url: str | None, token: str | None) -> None:
        self.url = setting("FORKD_URL", url)
        self.token = setting("FORKD_TOKEN", token)
        self.place: Endpoint | LocalDaemon = (
            named_endpoint(self.url, self.token) if self.url else local_daemon(self.token)
        )

    @property
    def local(self) -> LocalDaemon | None:
        return self.place if isinstance(self.place, LocalDaemon) else None

    def known_endpoint(self) -> Endpoint | None:
        """Where it was last found. This never starts it."""
        if isinstance(self.place, LocalDaemon):
            return self.place.known_endpoint
        return self.endpoint()

    def endpoint(self) -> Endpoint:
        if isinstance(self.place, LocalDaemon):
            return self.place.endpoint()
        if self.place.token is None:  # a daemon that started since may have written one
            self.place = named_endpoint(self.place.url, None)
        return self.place
