"""The REST API, a method for each route, with replies as plain dicts and lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from forkd import _calls
from forkd._calls import DEFAULT_TIMEOUT_SECS, BranchMode, StrPath
from forkd._client import DEFAULT_PATIENCE_SECS, Client
from forkd._errors import ControllerError

__all__ = ["BranchMode", "Controller", "ControllerError"]


class Controller:
    """A client of the daemon at `base_url`, or FORKD_URL, or else of a local one.

    The local daemon is found or started at the first use. `timeout` is how long the daemon
    may stay silent beyond the time that a call's own work may take.
    """

    def __init__(
        self,
        base_url: str | None = None,
        token: str | None = None,
        timeout: float | None = DEFAULT_PATIENCE_SECS,
    ) -> None:
        self._client = Client(base_url, token, timeout)

    @property
    def base_url(self) -> str:
        """The daemon's address. Reading it is a use."""
        return self._client.endpoint().url

    @base_url.setter
    def base_url(self, url: str) -> None:
        self._client = Client(url, self._client.token, self.timeout)

    @property
    def token(self) -> str | None:
        """The token that calls carry. Unless one was given, reading it is a use."""
        return self._client.token or self._client.endpoint().token

    @token.setter
    def token(self, token: str | None) -> None:
        self._client = Client(self._client.url, token, self.timeout)

    @property
    def timeout(self) -> float | None:
        return self._client.patience

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._client.patience = seconds

    def list_snapshots(self) -> list[dict[str, Any]]:
        return self._client.send(_calls.list_snapshots())

    def create_snapshot(
        self, tag: str, kernel: StrPath | None = None, rootfs: StrPath | None = None, **fields: Any
    ) -> dict[str, Any]:
        """Boot a parent and save it. `fields` are the route's others, such as `warm`."""
        request = {"tag": tag, "kernel": kernel, "rootfs": rootfs, **fields}
        return self._client.send(_calls.create_snapshot(request))

    def delete_snapshot(self, tag: str) -> None:
        self._client.send(_calls.delete_snapshot(tag))

    def spawn_sandboxes(
        self,
        snapshot_tag: str,
        n: int = 1,
        per_child_netns: bool = False,
        memory_limit_mib: int | None = None,
        prewarm: bool = False,
        live_fork: bool = False,
        hugepages: bool = False,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Start `n` children, which live until they are killed. `options` are as for Sandbox."""
        options |= _switched_on(
            per_child_netns=per_child_netns,
            prewarm=prewarm,
            live_fork=live_fork,
            hugepages=hugepages,
        )
        options["memory_limit_mib"] = memory_limit_mib
        return self._client.send(_calls.spawn(snapshot_tag, n, options))

    def list_sandboxes(self, labels: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
        return self._client.send(_calls.list_sandboxes(labels))

    def get_sandbox(self, sandbox_id: str) -> dict[str, Any]:
        return self._client.send(_calls.get_sandbox(sandbox_id))

    def kill_sandbox(self, sandbox_id: str) -> None:
        self._client.send(_calls.kill(sandbox_id))

    def branch_sandbox(
        self,
        sandbox_id: str,
        tag: str | None = None,
        diff: bool = False,
        measure_diff: bool = False,
        mode: BranchMode | None = None,
        wait: bool = True,
    ) -> dict[str, Any]:
        """Save a running sandbox as a snapshot. `mode` takes the place of `diff`."""
        request: dict[str, Any] = {"tag": tag, "mode": mode}
        request |= _switched_on(diff=diff and mode is None, measure_diff=measure_diff)
        if not wait:
            request["wait"] = False
        return self._client.send(_calls.branch(sandbox_id, request))

    def exec_command(
        self,
        sandbox_id: str,
        args: Sequence[str],
        timeout_secs: float = DEFAULT_TIMEOUT_SECS,
        **fields: Any,
    ) -> dict[str, Any]:
        """Run a program, without a shell. `fields` are the route's others, such as `env`."""
        return self._client.send(_calls.execute(sandbox_id, args, timeout_secs, **fields))

    def eval_code(
        self, sandbox_id: str, code: str, timeout_secs: float = DEFAULT_TIMEOUT_SECS
    ) -> dict[str, Any]:
        return self._client.send(_calls.evaluate(sandbox_id, code, timeout_secs))

    def ping_sandbox(self, sandbox_id: str) -> dict[str, Any]:
        return self._client.send(_calls.ping(sandbox_id))


def _switched_on(**switches: bool) -> dict[str, bool]:
    return {name: True for name, is_on in switches.items() if is_on}
