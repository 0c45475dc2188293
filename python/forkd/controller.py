"""The REST API, with replies as plain dicts and lists."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from forkd import _calls, _local_files, _process_calls
from forkd._calls import DEFAULT_TAG, DEFAULT_TIMEOUT_SECS, BranchMode, StrPath, given, segment
from forkd._daemon import Daemon
from forkd._errors import ControllerError, UsageError
from forkd._options import TenantOptions
from forkd._sync.client import DEFAULT_PATIENCE_SECS, Client
from forkd._sync.lifecycle import discard
from forkd._wire import Call

__all__ = ["BranchMode", "Controller", "ControllerError"]


class Controller:
    """A client of the daemon at `base_url`, or FORKD_URL, or else of a local one.

    The local daemon is found or started at the first use. `timeout` is how long the daemon
    may take to connect and to answer a query. Calls that do work have no such limit.
    """

    def __init__(
        self,
        base_url: str | None = None,
        token: str | None = None,
        timeout: float | None = DEFAULT_PATIENCE_SECS,
    ) -> None:
        self._client = Client(Daemon(base_url, token), timeout)

    @property
    def base_url(self) -> str:
        """The daemon's address. Reading it is a use."""
        return self._client.daemon.endpoint().url

    @base_url.setter
    def base_url(self, url: str) -> None:
        self._client = Client(Daemon(url, self._client.daemon.token), self.timeout)

    @property
    def token(self) -> str | None:
        """The token that calls carry. Unless one was given, reading it is a use."""
        return self._client.daemon.token or self._client.daemon.endpoint().token

    @token.setter
    def token(self, token: str | None) -> None:
        self._client = Client(Daemon(self._client.daemon.url, token), self.timeout)

    @property
    def timeout(self) -> float | None:
        return self._client.patience

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._client.patience = seconds

    def list_snapshots(self, labels: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
        return self._client.send(_calls.list_snapshots(labels))

    def create_snapshot(
        self,
        tag: str,
        kernel: StrPath | None = None,
        rootfs: StrPath | None = None,
        *,
        from_: str | None = None,
        **fields: Any,
    ) -> dict[str, Any]:
        """Boot a parent, or restore the snapshot `from_`, and save it.

        `fields` are the route's others, such as `run` and `warm`.
        """
        request = {"tag": tag, "kernel": kernel, "rootfs": rootfs, "from": from_, **fields}
        return self._client.send(_calls.create_snapshot(request))

    def snapshot_info(self, tag: str) -> dict[str, Any]:
        """Fetch a snapshot's sizes and its place in a chain."""
        return self._client.send(_calls.snapshot_info(tag))

    def compact_snapshot(self, tag: str, to: str) -> dict[str, Any]:
        """Copy a snapshot to one that has no chain."""
        return self._client.send(
            Call("POST", _calls.snapshot_path(tag) + "/compact", {"to": to}, long=True)
        )

    def delete_snapshot(self, tag: str, *, cascade: bool = False, force: bool = False) -> None:
        """If it has descendants, `cascade` deletes them too and `force` leaves them working."""
        self._client.send(_calls.delete_snapshot(tag, cascade, force))

    def delete_snapshots(
        self, labels: Mapping[str, str], *, cascade: bool = False, force: bool = False
    ) -> list[str]:
        """Delete those that have all of `labels`, and return their tags."""
        if not labels:
            raise UsageError("no labels are given, which would match every snapshot")
        path = "/v1/snapshots" + _calls.query(labels, cascade=cascade, force=force)
        return self._client.send(Call("DELETE", path, long=True))

    def pack_snapshot(self, tag: str, path: StrPath | None = None) -> Path:
        """Write a snapshot and its chain to one file, and return that file's path.

        After a failure, whatever was at `path` is still there.
        """
        file = Path(f"{tag}.forkd-snapshot.tar.zst" if path is None else path)
        chunks = self._client.stream(Call("GET", _calls.snapshot_path(tag) + "/pack", long=True))
        with _local_files.replacing(file, 0o600) as pack, closing(chunks):
            pack.writelines(chunks)
        return file

    def unpack_snapshot(self, path: StrPath, tag: str | None = None) -> dict[str, Any]:
        """Add a pack's snapshot, under `tag` or else under its own."""
        route = "/v1/snapshots/unpack" + _calls.query(tag=tag)
        with _local_files.reading(path) as chunks:
            return self._client.send(Call("POST", route, long=True, upload=chunks))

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
        return self._client.send(
            _calls.spawn(snapshot_tag, n, options),
            undo=lambda children: discard(self._client, (each["id"] for each in children)),
        )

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
        **fields: Any,
    ) -> dict[str, Any]:
        """Save a sandbox as a snapshot. `mode` takes the place of `diff`.

        `fields` are the route's others, such as `labels`.
        """
        fields |= _switched_on(diff=diff and mode is None, measure_diff=measure_diff)
        return self._client.send(_calls.branch(sandbox_id, wait, tag=tag, mode=mode, **fields))

    def exec_command(
        self,
        sandbox_id: str,
        args: Sequence[str],
        timeout_secs: float = DEFAULT_TIMEOUT_SECS,
        **fields: Any,
    ) -> dict[str, Any]:
        """Run a program, without a shell. `fields` are the route's others, such as `env`."""
        return self._client.send(_process_calls.execute(sandbox_id, args, timeout_secs, **fields))

    def eval_code(
        self, sandbox_id: str, code: str, timeout_secs: float = DEFAULT_TIMEOUT_SECS
    ) -> dict[str, Any]:
        return self._client.send(_process_calls.evaluate(sandbox_id, code, timeout_secs))

    def ping_sandbox(self, sandbox_id: str) -> dict[str, Any]:
        return self._client.send(Call("POST", _calls.sandbox_path(sandbox_id) + "/ping", long=True))

    def list_workspaces(self) -> list[dict[str, Any]]:
        return self._client.send(Call("GET", "/v1/workspaces"))

    def create_workspace(
        self, name: str, snapshot_tag: str = DEFAULT_TAG, **fields: Any
    ) -> dict[str, Any]:
        """Start a sandbox under a name. Its id is the reply's `live_sandbox_id`."""
        body = {"name": name, "snapshot_tag": snapshot_tag, **given(fields)}
        setup = _calls.setup_for(snapshot_tag)
        return self._client.send(Call("POST", "/v1/workspaces", body, long=True, first_use=setup))

    def get_workspace(self, name: str) -> dict[str, Any]:
        return self._client.send(Call("GET", _workspace(name)))

    def suspend_workspace(self, name: str) -> dict[str, Any]:
        """Save its sandbox as a snapshot, and kill the sandbox."""
        return self._client.send(Call("POST", _workspace(name) + "/suspend", long=True))

    def resume_workspace(self, name: str) -> dict[str, Any]:
        """Start a sandbox, with a new id, from what was saved."""
        return self._client.send(Call("POST", _workspace(name) + "/resume", long=True))

    def delete_workspace(self, name: str) -> None:
        """Its sandbox and what was saved go too."""
        self._client.send(Call("DELETE", _workspace(name), long=True))

    def capacity(self) -> dict[str, Any]:
        """Fetch what is free, on the `host` and for this `tenant`."""
        return self._client.send(Call("GET", "/v1/capacity"))

    def create_tenant(self, name: str, **grant: Unpack[TenantOptions]) -> dict[str, Any]:
        """Add a tenant. The reply has its `token`, which is never shown again."""
        return self._client.send(Call("POST", "/v1/tenants", {"name": name, **given(grant)}))

    def list_tenants(self) -> list[dict[str, Any]]:
        return self._client.send(Call("GET", "/v1/tenants"))

    def get_tenant(self, name: str) -> dict[str, Any]:
        return self._client.send(Call("GET", _tenant(name)))

    def update_tenant(self, name: str, **grant: Unpack[TenantOptions]) -> dict[str, Any]:
        """Change what is given. A quota that is given as None is removed."""
        unlimited = [key for key, value in grant.items() if value is None and key != "network"]
        body = given({**grant, "unlimited": unlimited or None})
        return self._client.send(Call("PATCH", _tenant(name), body, long=True))

    def delete_tenant(self, name: str) -> None:
        """All that it owns is erased."""
        self._client.send(Call("DELETE", _tenant(name), long=True))

    def issue_token(self, name: str, *, revoke_others: bool = False) -> dict[str, Any]:
        """Give a tenant another token. The reply has its `id` and the `token`."""
        body = {"revoke_others": revoke_others}
        return self._client.send(Call("POST", _tenant(name) + "/tokens", body))

    def revoke_token(self, name: str, token_id: str) -> None:
        self._client.send(Call("DELETE", f"{_tenant(name)}/tokens/{segment(token_id)}"))

    def list_pools(self) -> list[dict[str, Any]]:
        """Each warm pool's `tag`, `size` and how many are `ready`."""
        return self._client.send(Call("GET", "/v1/pools"))

    def set_pool_size(self, tag: str, size: int) -> dict[str, Any]:
        """Keep this many children of a snapshot ready. It does not wait for them."""
        return self._client.send(Call("PUT", f"/v1/pools/{segment(tag)}", {"size": size}))

    def share_snapshot(self, tag: str, shared: bool = True) -> dict[str, Any]:
        """Let every tenant use one of the administrator's snapshots, or end that."""
        return self._client.send(Call("PATCH", _calls.snapshot_path(tag), {"shared": shared}))


def _workspace(name: str) -> str:
    return f"/v1/workspaces/{segment(name)}"


def _tenant(name: str) -> str:
    return f"/v1/tenants/{segment(name)}"


def _switched_on(**switches: bool) -> dict[str, bool]:
    return {name: True for name, is_on in switches.items() if is_on}
