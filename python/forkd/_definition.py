"""What a harness says that a task runs in, and the build's request for that."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from forkd import _docker
from forkd._calls import DEFAULT_TAG, StrPath
from forkd._daemon import Daemon
from forkd._errors import UsageError
from forkd._options import SpawnOptions
from forkd._wire import Json

# Tasks are written for containers, which have all of their host's memory.
DEFAULT_MEMORY_MIB = 2048
# What Docker itself takes in a guest, and the disk of its template, which cannot shrink.
_DOCKER_MEMORY_MIB, _DOCKER_DISK_MIB = 1024, 20 << 10
# As harnesses do with Docker, so that an image's ENTRYPOINT runs and its CMD does not.
_KEEP_ALIVE = '\n\nCMD ["sh", "-c", "sleep infinity"]\n'


@dataclass(frozen=True, kw_only=True)
class Definition:
    """It has one of `snapshot`, `image`, `dockerfile` and `compose`.

    `compose_texts` take the place of that file's own text. The sizes are the task's own needs.
    """

    name: str = "task"
    version: str = ""
    snapshot: str | None = None
    image: str | None = None
    dockerfile: Path | None = None
    compose: Path | None = None
    compose_texts: Sequence[str] = ()
    compose_env: Mapping[str, str] = field(default_factory=dict)
    context: Path | None = None
    build_contexts: Mapping[str, str] = field(default_factory=dict)
    run: Sequence[str] = ()
    vcpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None

    def __post_init__(self) -> None:
        if sum(map(bool, (self.snapshot, self.image, self.dockerfile, self.compose))) != 1:
            raise UsageError("give only one of tag, image, dockerfile and compose")
        if self.image and re.search(r"[\s$\\]", self.image):
            raise UsageError(f"{self.image!r:.100} is not an image's name")

    @cached_property
    def tag(self) -> str:
        """After an edit of its files the snapshot is replaced, unless `version` changes too."""
        name = re.sub(r"[^A-Za-z0-9]+", "-", self.name).strip("-")[:40] or "task"
        return f"{name}-{sha256(ascii(self).encode()).hexdigest()[:10]}"

    @property
    def sizes(self) -> SpawnOptions:
        return {"vcpus": self.vcpus, "memory_mib": self.memory_mib, "disk_mib": self.disk_mib}

    def upload(self, daemon: Daemon) -> Json:
        """Send its files, and return the request."""
        request: Json = {"tag": self.tag, "reuse": True, "wait": False, "run": [*self.run]}
        request |= {**self.sizes, "memory_mib": self.memory_mib or DEFAULT_MEMORY_MIB}
        request["build_contexts"] = _docker.upload_stand_ins(daemon, self.build_contexts)
        if self.compose:
            return request | self._upload_stack(daemon, self.compose)
        if self.dockerfile:
            request |= _docker.upload_dockerfile(daemon, self.dockerfile, self.context)
        text = request.get("dockerfile", f"FROM {self.image}")
        return request | {"dockerfile": text + _KEEP_ALIVE, "entrypoint": True}

    def _upload_stack(self, daemon: Daemon, file: Path) -> Json:
        texts = [*self.compose_texts] or [_docker.text_of(file)]
        context = self.context or file.parent
        return {
            "compose": file.relative_to(context).as_posix(),
            "compose_texts": texts,
            "compose_env": _docker.mentioned("\n".join(texts), {**os.environ, **self.compose_env}),
            "context": _docker.upload_context(daemon, context, [context / ".forkdignore"]),
            "memory_mib": max(DEFAULT_MEMORY_MIB, (self.memory_mib or 0) + _DOCKER_MEMORY_MIB),
            "disk_mib": self.disk_mib and max(self.disk_mib, _DOCKER_DISK_MIB),
        }


def define(
    tag: str | None,
    image: str | None,
    dockerfile: StrPath | None,
    compose: StrPath | None,
    options: SpawnOptions,
) -> tuple[Definition, SpawnOptions]:
    """Also return a spawn's options without the sizes. With no source it is `python`."""
    files = [Path(each).expanduser().resolve() if each else None for each in (dockerfile, compose)]
    rest = options.copy()
    definition = Definition(
        name=image or next((each.parent.name for each in files if each), ""),
        snapshot=tag or (None if image or any(files) else DEFAULT_TAG),
        image=image,
        dockerfile=files[0],
        compose=files[1],
        vcpus=rest.pop("vcpus", None),
        memory_mib=rest.pop("memory_mib", None),
        disk_mib=rest.pop("disk_mib", None),
    )
    return definition, rest
