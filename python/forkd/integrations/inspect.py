"""Inspect's samples: `inspect eval --sandbox forkd`."""

import errno
import json
import math
import os
import re
import shlex
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

import anyio
import yaml
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType as Config,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    is_dockerfile,
    sandboxenv,
)

from forkd import _docker
from forkd._async.environment import AsyncEnvironment
from forkd._async.sandbox import AsyncSandbox
from forkd._calls import DEFAULT_TAG
from forkd._definition import Definition
from forkd._errors import UsageError
from forkd._process_calls import CANNOT_RUN, shell_status

_LABEL = "inspect"
_MIB_OF_UNIT = {"": 1 / (1 << 20), "k": 1 / 1024, "m": 1, "g": 1024, "t": 1 << 20}

# By their tags. The samples of a task share them.
_environments: dict[str, AsyncEnvironment] = {}
# Those that no sample has cleaned up, by their ids.
_running: dict[str, AsyncSandbox] = {}


@sandboxenv(name="forkd")
class ForkdSandboxEnvironment(SandboxEnvironment):
    """A sandbox, or one service of its Compose stack. `sandbox` forks, pauses and rolls back."""

    def __init__(self, sandbox: AsyncSandbox, service: str | None = None) -> None:
        super().__init__()
        self.sandbox = sandbox
        self.service = service

    @classmethod
    def config_files(cls) -> list[str]:
        names = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]
        return [*names, "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> ComposeConfig:
        return ComposeConfig.model_validate(config)

    @classmethod
    async def task_init(cls, task_name: str, config: Config | None) -> None:
        """Build it outside any sample's time limit, unless it depends on the sample."""
        definition, _ = _define(config, {})
        environment = _environments[definition.tag] = AsyncEnvironment(definition)
        if not any("SAMPLE_METADATA_" in text for text in definition.compose_texts):
            await environment.build()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        definition, services = _define(config, metadata)
        environment = _environments.setdefault(definition.tag, AsyncEnvironment(definition))
        # As with Inspect's own provider, only a Compose file can ask for a network.
        sandbox = await environment.spawn(
            labels={_LABEL: "sample"},
            network=None if services else {"allow": []},
            # Inspect has no options for a provider, and a task's configuration is Docker's.
            preemptible=os.environ.get("FORKD_PREEMPTIBLE", "").lower() in ("1", "true"),
        )
        _running[sandbox.id] = sandbox
        return {name: cls(sandbox, name) for name in services} or {"default": cls(sandbox)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: Config | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        sandbox = next(iter(environments.values())).as_type(cls).sandbox
        with anyio.CancelScope(shield=True):
            await sandbox.kill()
        _running.pop(sandbox.id, None)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config | None, cleanup: bool) -> None:
        _environments.clear()  # the next run sees any edit of the files
        with anyio.CancelScope(shield=True):
            while _running:
                _, sandbox = _running.popitem()
                if cleanup:
                    await sandbox.kill()
                else:
                    await sandbox.keep()
                    print(f"Kept {sandbox.id}. Remove it with: inspect sandbox cleanup forkd")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        for sandbox in await AsyncSandbox.list({_LABEL: "sample"}):
            if id in (None, sandbox.id):
                await sandbox.kill()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        result = await self.sandbox.commands.run(
            cmd, timeout, stdin=input, cwd=cwd, env=env, user=user, service=self.service
        )
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        if result.timed_out:
            output = (result.stdout + result.stderr)[-limit:]
            raise SandboxTimeoutError(
                f"the command timed out after {timeout} s", output, reason="command"
            )
        if result.truncated or max(len(result.stdout_bytes), len(result.stderr_bytes)) > limit:
            output = result.stdout[:limit] + result.stderr[:limit]
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, output
            )
        if result.exit_code == CANNOT_RUN and re.fullmatch(
            r"forkd: .*: permission denied\n", result.stderr
        ):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        code = shell_status(result.exit_code)
        return ExecResult(code == 0, code, result.stdout, result.stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await self.sandbox.files.write(file, contents, user=user, service=self.service)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        content = await self.sandbox.files._read(file, user, self.service, limit + 1)
        if len(content) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        flags = [
            f"--{name}={value}"
            for name, value in (("user", user), ("service", self.service))
            if value
        ]
        return SandboxConnection(
            type="forkd", command=shlex.join(["forkd", "shell", *flags, self.sandbox.id])
        )


def _define(config: Config | None, metadata: dict[str, str]) -> tuple[Definition, list[str]]:
    """Also return the services, the default one first. A name that is no file is a snapshot's."""
    if isinstance(config, ComposeConfig):
        model = config.model_dump(mode="json", by_alias=True, exclude_none=True)
        return _define_stack(Path.cwd() / "compose.yaml", json.dumps(model), {})
    if config is not None and not isinstance(config, str):
        raise UsageError(
            f"forkd takes a Dockerfile, a Compose file or a tag, and not {config!r:.80}"
        )
    if config is None or not (is_dockerfile(config) or config.endswith((".yaml", ".yml"))):
        return Definition(snapshot=config or DEFAULT_TAG), []
    file = Path(config).resolve()
    if is_dockerfile(config):
        return Definition(name=file.parent.name, dockerfile=file), []
    return _define_stack(file, _docker.text_of(file), metadata)


def _define_stack(file: Path, text: str, metadata: dict[str, str]) -> tuple[Definition, list[str]]:
    try:
        services = {
            name: dict(each) for name, each in (yaml.safe_load(text) or {})["services"].items()
        }
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"{file} is not a Compose file with services: {error}") from None
    default = next((name for name, each in services.items() if each.get("x-default")), "default")
    if default not in services:
        raise UsageError(f"{file} needs a service that is named default, or has x-default: true")
    # A build's context may lie above the file. The upload must hold both.
    builds = {name: each["build"] for name, each in services.items() if each.get("build")}
    contexts = {
        name: (
            file.parent / (each if isinstance(each, str) else each.get("context", "."))
        ).resolve()
        for name, each in builds.items()
    }
    relative = {
        name: {"build": {"context": Path(os.path.relpath(each, file.parent)).as_posix()}}
        for name, each in contexts.items()
        if "$" not in str(each)
    }
    variables = {
        f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value)
        for key, value in metadata.items()
    }
    total = partial(_total, [*services.values()])
    definition = Definition(
        name=file.parent.name,
        compose=file,
        compose_texts=[text, json.dumps({"services": relative})],
        compose_env=_docker.mentioned(text, variables),
        context=Path(os.path.commonpath([file.parent, *contexts.values()])),
        vcpus=min(math.ceil(total("cpus", "cpus", {"": 1})), os.cpu_count() or 1) or None,
        memory_mib=math.ceil(total("mem_limit", "memory", _MIB_OF_UNIT)) or None,
    )
    return definition, [default, *(name for name in services if name != default)]


def _total(
    services: list[dict[str, Any]], key: str, deploy_key: str, units: dict[str, float]
) -> float:
    """The sum of the limits that are written out. Docker enforces each."""
    total = 0.0
    for service in services:
        limits = ((service.get("deploy") or {}).get("resources") or {}).get("limits") or {}
        written = str(service.get(key) or limits.get(deploy_key)).lower()
        if size := re.fullmatch(r"(\d*\.?\d+) ?([kmgt]?)i?b?", written):
            total += float(size[1]) * units.get(size[2], 0)
    return total
