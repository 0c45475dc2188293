"""The REST API, with replies as plain dicts and lists."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forkd import _calls, _local_files, _process_calls, _tenant_calls
from forkd._calls import DEFAULT_TAG, DEFAULT_TIMEOUT_SECS, BranchMode, StrPath
from forkd._daemon import Daemon
from forkd._errors import ControllerError
from forkd._sync.client import DEFAULT_PATIENCE_SECS, Client
from forkd._sync.unwanted import discard

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from forkd._options import TenantOptions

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
        return self._client.send(_calls.compact(tag, to))

    def delete_snapshot(self, tag: str, *, cascade: bool = False, force: bool = False) -> None:
        """If it has descendants, `cascade` deletes them too and `force` leaves them working."""
        self._client.send(_calls.delete_snapshot(tag, cascade, force))

    def delete_snapshots(
        self, labels: Mapping[str, str], *, cascade: bool = False, force: bool = False
    ) -> list[str]:
        """Delete those that have all of `labels`, and return their tags."""
        return self._client.send(_calls.delete_snapshots(labels, cascade, force))

    def pack_snapshot(self, tag: str, path: StrPath | None = None) -> Path:
        """Write a snapshot and its chain to one file, and return that file's path.

        After a failure, whatever was at `path` is still there.
        """
        file = Path(f"{tag}.forkd-snapshot.tar.zst" if path is None else path)
        with (
            _local_files.replacing(file, 0o600) as pack,
            closing(self._client.stream(_calls.pack(tag))) as chunks,
        ):
            pack.writelines(chunks)
        return file

    def unpack_snapshot(self, path: StrPath, tag: str | None = None) -> dict[str, Any]:
        """Add a pack's snapshot, under `tag` or else under its own."""
        with _local_files.reading(path) as chunks:
            return self._client.send(_calls.unpack(tag, chunks))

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
        return self._client.send(_calls.act(sandbox_id, "ping"))

    def list_workspaces(self) -> list[dict[str, Any]]:
        return self._client.send(_calls.list_workspaces())

    def create_workspace(
        self, name: str, snapshot_tag: str = DEFAULT_TAG, **fields: Any
    ) -> dict[str, Any]:
        """Start a sandbox under a name. Its id is the reply's `live_sandbox_id`."""
        return self._client.send(_calls.create_workspace(name, snapshot_tag, fields))

    def get_workspace(self, name: str) -> dict[str, Any]:
        return self._client.send(_calls.get_workspace(name))

    def suspend_workspace(self, name: str) -> dict[str, Any]:
        """Save its sandbox as a snapshot, and kill the sandbox."""
        return self._client.send(_calls.act_on_workspace(name, "suspend"))

    def resume_workspace(self, name: str) -> dict[str, Any]:
        """Start a sandbox, with a new id, from what was saved."""
        return self._client.send(_calls.act_on_workspace(name, "resume"))

    def delete_workspace(self, name: str) -> None:
        """Its sandbox and what was saved go too."""
        self._client.send(_calls.delete_workspace(name))

    def capacity(self) -> dict[str, Any]:
        """Fetch what is free, on the `host` and for this `tenant`."""
        return self._client.send(_tenant_calls.capacity())

    def create_tenant(self, name: str, **grant: Unpack[TenantOptions]) -> dict[str, Any]:
        """Add a tenant. The reply has its `token`, which is never shown again."""
        return self._client.send(_tenant_calls.create(name, grant))

    def list_tenants(self) -> list[dict[str, Any]]:
        return self._client.send(_tenant_calls.list_all())

    def get_tenant(self, name: str) -> dict[str, Any]:
        return self._client.send(_tenant_calls.get(name))

    def update_tenant(self, name: str, **grant: Unpack[TenantOptions]) -> dict[str, Any]:
        """Change what is given. A quota that is given as None is removed."""
        return self._client.send(_tenant_calls.update(name, grant))

    def delete_tenant(self, name: str) -> None:
        """All that it owns is erased."""
        self._client.send(_tenant_calls.delete(name))

    def issue_token(self, name: str, *, revoke_others: bool = False) -> dict[str, Any]:
        """Give a tenant another token. The reply has its `id` and the `token`."""
        return self._client.send(_tenant_calls.issue_token(name, revoke_others))

    def revoke_token(self, name: str, token_id: str) -> None:
        self._client.send(_tenant_calls.revoke_token(name, token_id))

    def list_pools(self) -> list[dict[str, Any]]:
        """Each warm pool's `tag`, `size` and how many are `ready`."""
        return self._client.send(_tenant_calls.list_pools())

    def set_pool_size(self, tag: str, size: int) -> dict[str, Any]:
        """Keep this many children of a snapshot ready. It does not wait for them."""
        return self._client.send(_tenant_calls.set_pool_size(tag, size))

    def share_snapshot(self, tag: str, shared: bool = True) -> dict[str, Any]:
        """Let every tenant use one of the administrator's snapshots, or end that."""
        return self._client.send(_tenant_calls.share_snapshot(tag, shared))


def _switched_on(**switches: bool) -> dict[str, bool]:
    return {name: True for name, is_on in switches.items() if is_on}
