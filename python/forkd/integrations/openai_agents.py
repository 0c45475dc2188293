"""The OpenAI Agents SDK's sandboxes: `SandboxRunConfig(client=ForkdSandboxClient())`."""

import io
import secrets
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, cast

from agents.sandbox.errors import (
    ExecTimeoutError,
    ExecTransportError,
    WorkspaceArchiveReadError,
    WorkspaceArchiveWriteError,
    WorkspaceReadNotFoundError,
)
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import SandboxSession, SandboxSessionState
from agents.sandbox.session.base_sandbox_session import BaseSandboxSession
from agents.sandbox.session.sandbox_client import BaseSandboxClient, BaseSandboxClientOptions
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult, User

from forkd._async.environment import AsyncEnvironment
from forkd._async.sandbox import AsyncSandbox
from forkd._async.snapshot import AsyncSnapshot
from forkd._definition import define
from forkd._errors import ForkdError, GuestFileNotFoundError, NotFoundError, UsageError
from forkd._options import SpawnOptions
from forkd._process_calls import shell_status

# A saved session is this, and the tag of its snapshot.
_REFERENCE = b"forkd snapshot: "


class ForkdSandboxClientOptions(BaseSandboxClientOptions):
    """At most one of `tag`, `image`, `dockerfile` and `compose`, and what a spawn takes.

    A saved session's snapshot is deleted after `saved_ttl_secs`, or with 0 never.
    """

    type: Literal["forkd"] = "forkd"
    tag: str | None = None
    image: str | None = None
    dockerfile: Path | None = None
    compose: Path | None = None
    service: str | None = None
    vcpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    network: dict[str, list[str]] | None = None
    env: dict[str, str] | None = None
    idle_pause_secs: float | None = None
    preemptible: bool | None = None
    saved_ttl_secs: float = 30 * 24 * 3600


class ForkdSandboxSessionState(SandboxSessionState):
    type: Literal["forkd"] = "forkd"
    options: ForkdSandboxClientOptions
    sandbox_id: str
    saved_tag: str | None = None


class ForkdSandboxSession(BaseSandboxSession):
    """Saving it branches the whole machine, so its processes run on when it is resumed."""

    state: ForkdSandboxSessionState

    def __init__(self, state: ForkdSandboxSessionState, sandbox: AsyncSandbox) -> None:
        self.state = state
        self.sandbox = sandbox
        self._service = state.options.service
        self._latest_tag: str | None = None

    async def _prepare_backend_workspace(self) -> None:
        await self.sandbox.files.mkdir(self.state.manifest.root, service=self._service)

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        args, user = [str(each) for each in command], None
        if args[:2] == ["sudo", "-u"] and args[3:4] == ["--"]:  # an image need not have sudo
            user, args = args[2], args[4:]
        env = await self.state.manifest.environment.resolve()
        try:
            result = await self.sandbox.commands.run(
                args,
                timeout,
                cwd=self.state.manifest.root,
                env=env,
                user=user,
                service=self._service,
            )
        except ForkdError as error:
            raise ExecTransportError(command=command, cause=error, message=str(error)) from error
        if result.timed_out:
            raise ExecTimeoutError(command=command, timeout_s=timeout)
        code = shell_status(result.exit_code)
        return ExecResult(stdout=result.stdout_bytes, stderr=result.stderr_bytes, exit_code=code)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        inside = (await self._validate_path_access(path)).as_posix()
        try:
            content = await self.sandbox.files.read_bytes(
                inside, user=_name_of(user), service=self._service
            )
        except GuestFileNotFoundError as error:
            raise WorkspaceReadNotFoundError(path=path, cause=error) from error
        except ForkdError as error:
            raise WorkspaceArchiveReadError(path=path, cause=error) from error
        return io.BytesIO(content)

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        inside = (await self._validate_path_access(path, for_write=True)).as_posix()
        try:
            await self.sandbox.files.write(
                inside, cast("Any", data), user=_name_of(user), service=self._service
            )
        except ForkdError as error:
            raise WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def running(self) -> bool:
        try:
            return (await self.sandbox.info()).state != "failed"
        except NotFoundError:
            return False

    async def persist_workspace(self) -> io.IOBase:
        tag, ttl = f"agents-{secrets.token_hex(8)}", self.state.options.saved_ttl_secs or None
        root = Path(self.state.manifest.root)
        if ephemeral := [
            (root / each).as_posix() for each in self._persist_workspace_skip_relpaths()
        ]:
            async with self.sandbox.fork(network={"allow": []}) as (copy,):
                remove = ["rm", "-rf", "--", *ephemeral]
                await copy.commands.run(remove, user="0", service=self._service, check=True)
                await copy.branch(tag, ttl_secs=ttl)
        else:
            await self.sandbox.branch(tag, ttl_secs=ttl)
        self._latest_tag = tag
        return io.BytesIO(_REFERENCE + tag.encode())

    async def _persist_snapshot(self) -> None:
        """The SDK overwrites the reference to the last save, so that snapshot goes too."""
        self._latest_tag = earlier = self.state.saved_tag
        await super()._persist_snapshot()
        self.state.saved_tag = self._latest_tag
        if earlier and earlier != self._latest_tag:
            with suppress(NotFoundError):
                await (await AsyncSnapshot.get(earlier)).delete(force=True)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        """It also takes the tar that another provider saved."""
        content, root = data.read(), self.state.manifest.root
        try:
            if content.startswith(_REFERENCE):
                await self.sandbox.rollback(content.removeprefix(_REFERENCE).decode())
                self._set_start_state_preserved(True)
            else:
                await self.sandbox.commands.run(
                    ["tar", "-x", "-C", root], stdin=content, service=self._service, check=True
                )
        except ForkdError as error:
            raise WorkspaceArchiveWriteError(
                path=Path(root), cause=error, message=str(error)
            ) from error

    async def _shutdown_backend(self) -> None:
        await self.sandbox.kill()


class ForkdSandboxClient(BaseSandboxClient[ForkdSandboxClientOptions | None]):
    """Builds each environment once, and forks it for each session."""

    backend_id = "forkd"
    supports_default_options = True

    def __init__(self) -> None:
        self._environments: dict[str, AsyncEnvironment] = {}

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: ForkdSandboxClientOptions | None = None,
    ) -> SandboxSession:
        manifest = self._validate_manifest_for_create(manifest or Manifest())
        options, session_id = options or ForkdSandboxClientOptions(), uuid.uuid4()
        saved = resolve_snapshot(snapshot, str(session_id))
        sandbox = await self._spawn(options)
        state = ForkdSandboxSessionState(
            session_id=session_id,
            snapshot=saved,
            manifest=manifest,
            options=options,
            sandbox_id=sandbox.id,
        )
        return self._wrap_session(ForkdSandboxSession(state, sandbox))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await cast("ForkdSandboxSession", session._inner).sandbox.kill()
        return session

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, ForkdSandboxSessionState):
            raise UsageError(f"the session is of {state.type}, and not of forkd")
        state.assert_path_grants_rebound()
        try:
            session = ForkdSandboxSession(
                state, await AsyncSandbox.connect(state.sandbox_id, timeout=0)
            )
            session._set_start_state_preserved(True)
        except NotFoundError:
            session = ForkdSandboxSession(state, await self._spawn(state.options))
            state.sandbox_id, state.workspace_root_ready = session.sandbox.id, False
        return self._wrap_session(session)

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, ForkdSandboxSessionState)

    async def _spawn(self, options: ForkdSandboxClientOptions) -> AsyncSandbox:
        given = cast(
            "SpawnOptions",
            {name: value for name, value in options if name in SpawnOptions.__annotations__},
        )
        definition, rest = define(
            options.tag, options.image, options.dockerfile, options.compose, given
        )
        environment = self._environments.setdefault(definition.tag, AsyncEnvironment(definition))
        return await environment.spawn(**rest)


def _name_of(user: str | User | None) -> str | None:
    return user.name if isinstance(user, User) else user
