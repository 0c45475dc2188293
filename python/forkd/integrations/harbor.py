"""Harbor's trials: `harbor run --env forkd.integrations.harbor:ForkdEnvironment`."""

import json
import math
from functools import partial
from pathlib import Path

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker.compose_env import legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field

from forkd import _docker, _options
from forkd._async.environment import AsyncEnvironment
from forkd._async.sandbox import AsyncSandbox
from forkd._definition import Definition
from forkd._errors import UsageError
from forkd._process_calls import shell_status

_MAIN = "main"
_LOG_DIRS = ("/logs/agent", "/logs/verifier", "/logs/artifacts")

# By their tags. The trials of a job share them.
_environments: dict[str, AsyncEnvironment] = {}


class ForkdOptions(EnvironmentOptions):
    """What `--ek NAME=VALUE` sets."""

    build_contexts: dict[str, str] = Field(default={}, description="Stand-ins for images.")
    idle_pause_secs: float | None = Field(
        default=None, description="Pause a trial that has been idle this long, until its next call."
    )
    preemptible: bool = Field(
        default=False, description="Pause an idle trial when another needs its memory."
    )


class ForkdEnvironment(BaseEnvironment):
    """A fork of the task's environment, which is built once."""

    options_model = ForkdOptions
    options: ForkdOptions
    _sandbox: AsyncSandbox | None = None

    @staticmethod
    def type() -> str:
        return "forkd"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    @property
    def sandbox(self) -> AsyncSandbox:
        """For an agent or a verifier that forks, pauses or rolls back its trial."""
        if self._sandbox is None:
            raise UsageError("the environment is not running")
        return self._sandbox

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    @property
    def _compose_files(self) -> list[Path]:
        own = self.environment_dir / COMPOSE_FILE_NAME
        return ([own] if own.exists() else []) + self.extra_docker_compose_paths

    @property
    def _main(self) -> str | None:
        return _MAIN if self._uses_compose else None

    def _validate_definition(self) -> None:
        if self._host_mounts:
            raise ValueError("forkd does not mount the host's directories in a trial")
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    async def start(self, force_build: bool) -> None:
        definition = self._definition(force_build)
        environment = _environments.setdefault(definition.tag, AsyncEnvironment(definition))
        await environment.build(no_cache=force_build)
        self._sandbox = await environment.spawn(
            env=None if self._uses_compose else self._startup_env(),
            labels={"harbor": self.session_id[-60:]},
            network=_policy(self.network_policy) or None,
            idle_pause_secs=self.options.idle_pause_secs,
            preemptible=self.options.preemptible,
        )
        await self._upload_environment_dir_after_start()

    def _definition(self, force_build: bool) -> Definition:
        directory, image = self.environment_dir.resolve(), self.task_env_config.docker_image
        if not should_use_prebuilt_docker_image(
            directory, docker_image=image, force_build=force_build
        ):
            image = None
        # Made in the build, so that a trial starts with no command.
        outputs = sorted({*_LOG_DIRS, *self._mount_targets(writable_only=True)})
        cpus, memory = self._effective_cpus, self._effective_memory_mb
        define = partial(
            Definition,
            name=self.environment_name,
            version="" if image and not self._uses_compose else self.environment_id,
            build_contexts=self.options.build_contexts,
            run=[self._ensure_dirs_command(outputs)],
            vcpus=math.ceil(cpus) if cpus else None,
            memory_mib=memory,
            disk_mib=self._effective_storage_mb,
        )
        if not self._uses_compose:
            return define(image=image, dockerfile=None if image else directory / DOCKERFILE_NAME)
        variables = self._startup_env()
        main = {
            "command": ["sh", "-c", "sleep infinity"],
            "volumes": [f"{each}:{each}" for each in outputs],
            "environment": {name: value.replace("$", "$$") for name, value in variables.items()},
            **({"mem_limit": f"{memory}m"} if memory else {}),
        }
        if image:
            main["image"] = image
        elif (directory / DOCKERFILE_NAME).exists():
            main["build"] = {"context": "."}
        variables |= legacy_log_mount_env_vars(self._mounts, host_value="target")
        variables |= {
            "CONTEXT_DIR": ".",
            "MAIN_IMAGE_NAME": _MAIN,
            "PREBUILT_IMAGE_NAME": image or "",
        }
        variables |= {"CPUS": str(cpus or 1), "MEMORY": f"{memory or 0}M"}
        texts = [
            json.dumps({"services": {_MAIN: main}}),
            *map(_docker.text_of, self._compose_files),
        ]
        return define(
            compose=directory / COMPOSE_FILE_NAME, compose_texts=texts, compose_env=variables
        )

    async def stop(self, delete: bool) -> None:
        """One that is not deleted is paused, and outlives the job."""
        sandbox, self._sandbox = self._sandbox, None
        if sandbox and delete:
            await sandbox.kill()
        elif sandbox:
            await sandbox.keep()
            await sandbox.pause()
            self.logger.info(f"Kept the sandbox {sandbox.id}")

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.sandbox.update(network=_policy(network_policy))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd, user = cwd or self.task_env_config.workdir, self._resolve_user(user)
        return await self._run(command, self._main, cwd, self._merge_env(env), timeout_sec, user)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._run(command, service, cwd, env, timeout_sec, user)

    async def _run(
        self,
        command: str,
        service: str | None,
        cwd: str | None,
        env: dict[str, str] | None,
        timeout: int | None,
        user: str | int | None,
    ) -> ExecResult:
        show = self._output_callback()
        result = await self.sandbox.commands.run(
            command,
            timeout,
            env=env,
            cwd=cwd,
            user=None if user is None else str(user),
            service=service,
            on_stdout=(lambda text: show(text, "stdout")) if show else None,
            on_stderr=(lambda text: show(text, "stderr")) if show else None,
        )
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {timeout} seconds")
        code = shell_status(result.exit_code)
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=code)

    async def stop_service(self, service: str) -> None:
        command = ["docker", "compose", "stop", "--", service]
        await self.sandbox.commands.run(command, check=True)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.sandbox.files.upload(source_path, target_path, user="0", service=self._main)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_file(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        service = self._main if self.is_main_service(service) else service
        await self.sandbox.files.download(source_path, target_path, user="0", service=service)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self.service_download_file(source_dir, target_dir, service=service)


def _policy(policy: NetworkPolicy) -> _options.NetworkPolicy:
    return {} if policy.network_mode == NetworkMode.PUBLIC else {"allow": policy.allowed_hosts}
