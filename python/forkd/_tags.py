"""Lets a snapshot stand wherever its tag can."""

from forkd._daemon import Daemon


class Tagged:
    """What Snapshot and AsyncSnapshot share."""

    def __init__(self, daemon: Daemon, tag: str) -> None:
        self.tag = tag
        self._daemon = daemon

    def __str__(self) -> str:
        return self.tag

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.tag}>"


def tag_of(snapshot: str | Tagged) -> str:
    return snapshot.tag if isinstance(snapshot, Tagged) else snapshot


def source_of(snapshot: str | Tagged, url: str | None, token: str | None) -> tuple[Daemon, str]:
    """Without a `url`, a snapshot is used on the daemon that has it."""
    if isinstance(snapshot, Tagged) and url is None:
        own = snapshot._daemon
        return own if token is None else Daemon(own.url, token), snapshot.tag
    return Daemon(url, token), tag_of(snapshot)
