"""Saved machines, and building them."""

import builtins
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import Self, Unpack

from forkd import _calls, _docker, _transfer
from forkd._async.client import AsyncClient, OnText
from forkd._asyncio.concurrency import blocking
from forkd._calls import StrPath
from forkd._daemon import Daemon
from forkd._errors import NotFoundError, UsageError
from forkd._options import BuildOptions
from forkd._tags import Tagged, source_of
from forkd._wire import Json

_SIGNS_OF_FIRST_USE = ("run `forkd setup`", f"snapshot {_calls.DEFAULT_TAG} not found")


class AsyncSnapshot(Tagged):
    """A snapshot that exists. Pass it wherever a tag is wanted."""

    @classmethod
    async def build(
        cls,
        tag: str,
        *,
        from_: str | Tagged | None = None,
        image: StrPath | None = None,
        packages: str | Sequence[str] | None = None,
        copy: Mapping[Any, StrPath] | None = None,
        run: str | Sequence[str] | None = None,
        steps: Sequence[str | Mapping[Any, StrPath]] | None = None,
        dockerfile: StrPath | None = None,
        compose: StrPath | None = None,
        context: StrPath | None = None,
        build_contexts: Mapping[str, str] | None = None,
        secrets: Mapping[str, str | bytes] | None = None,
        on_log: OnText | None = None,
        url: str | None = None,
        token: str | None = None,
        **options: Unpack[BuildOptions],
    ) -> Self:
        """Build `tag`, or return it at once if it was built from the same inputs.

        The base is the snapshot `from_`, or an OCI `image`, or else the default image. An image
        is a registry's name, or the path of a `docker save` file or a layout directory. `copy` maps
        local paths to their paths in the guest, without what a `.dockerignore` names.
        `steps` takes the place of `copy` and `run`, with commands and copies in any order.
        `on_log` gets the log as it is written.

        A `dockerfile` or a `compose` file takes the place of all those but `run`. Its `context` is
        its own directory by default. `build_contexts` has stand-ins for images, and `secrets` what
        a RUN can mount.
        """
        if (dockerfile and compose) or (context and not (dockerfile or compose)):
            raise UsageError("give one of dockerfile and compose, to which context belongs")
        daemon, base = source_of(from_, url, token) if from_ else (Daemon(url, token), None)
        client = AsyncClient(daemon)
        request: Json = {
            "tag": tag,
            "from": base,
            "packages": packages.split() if isinstance(packages, str) else packages,
            "copy": await blocking(lambda: _transfer.upload_copies(daemon, copy)) if copy else None,
            "image": await _image(daemon, image),
            "run": [run] if isinstance(run, str) else run,
            "steps": await blocking(lambda: _transfer.upload_steps(daemon, steps))
            if steps
            else None,
            "reuse": True,
            **options,
            "wait": False,
        }
        if dockerfile:
            request |= await blocking(
                lambda: _docker.upload_dockerfile(daemon, dockerfile, context)
            )
        if compose:
            request |= await blocking(lambda: _docker.upload_compose(daemon, compose, context))
        if build_contexts:
            stand_ins = await blocking(lambda: _docker.upload_stand_ins(daemon, build_contexts))
            request["build_contexts"] = stand_ins
        if secrets:
            request["secrets"] = _docker.encode_secrets(secrets)
        await submit_build(client, request, on_log)
        return cls(daemon, tag)

    @classmethod
    async def get(cls, tag: str, *, url: str | None = None, token: str | None = None) -> Self:
        """Find one, or raise NotFoundError."""
        snapshot = cls(Daemon(url, token), tag)
        await snapshot.info()
        return snapshot

    @classmethod
    async def list(
        cls,
        labels: Mapping[str, str] | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
    ) -> builtins.list[Self]:
        """Find all that have all of `labels`."""
        daemon = Daemon(url, token)
        call = _calls.list_snapshots(labels).then(lambda found: [each["tag"] for each in found])
        return [cls(daemon, tag) for tag in await AsyncClient(daemon).send(call)]

    async def info(self) -> dict[str, Any]:
        """Fetch its sizes and its place in a chain."""
        return await AsyncClient(self._daemon).send(_calls.snapshot_info(self.tag))

    async def delete(self, *, cascade: bool = False, force: bool = False) -> None:
        """If it has descendants, `cascade` deletes them too and `force` leaves them working."""
        await AsyncClient(self._daemon).send(_calls.delete_snapshot(self.tag, cascade, force))


async def submit_build(client: AsyncClient, request: Json, on_log: OnText | None) -> None:
    """Start a build, and wait for its end."""
    tag = request["tag"]
    call = _calls.create_snapshot(request)
    await client.send(call)
    try:
        await client.follow_build(tag, on_log, client.patience)
    except NotFoundError as error:
        is_first_use = any(sign in str(error) for sign in _SIGNS_OF_FIRST_USE)
        if not (is_first_use and await client.prepare(_calls.remedy(call, error))):
            raise
        await client.send(call)
        await client.follow_build(tag, on_log, client.patience)


async def _image(daemon: Daemon, image: StrPath | None) -> str | None:
    if image is None or (isinstance(image, str) and not _is_path(image)):
        return image
    return await blocking(lambda: _transfer.upload_image(daemon, Path(image).expanduser()))


def _is_path(image: str) -> bool:
    """A directory that happens to be called "python" must not stand in for that image."""
    is_archive = image.endswith((".tar", ".tar.gz", ".tgz"))
    is_layout = os.path.isfile(os.path.join(image, "oci-layout"))
    return is_archive or is_layout or image.startswith((".", "~")) or os.path.isabs(image)
