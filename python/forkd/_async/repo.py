"""Copies a git repository into a sandbox, and brings what was done there back as branches."""

from __future__ import annotations

import secrets
import tempfile
from pathlib import Path

from forkd import _git, _process_calls, _transfer
from forkd._async.guest import AsyncGuest
from forkd._asyncio.concurrency import blocking
from forkd._calls import StrPath
from forkd._errors import ArchiveError
from forkd._file_calls import FileCalls, guest_path


class AsyncRepoCopy:
    """`directory` is the copy's path in the guest, and `branches` has those that came back."""

    def __init__(self, repo: _git.Repo) -> None:
        self._repo = repo
        self._prefix = f"forkd/{secrets.token_hex(3)}"
        self.directory: str | None = None
        self.branches: dict[int, str] = {}

    async def check_out(self, sandbox: AsyncGuest, path: StrPath | None) -> None:
        target = "" if path is None else guest_path(path)
        with tempfile.TemporaryDirectory(prefix="forkd-repo-") as scratch:
            pack = Path(scratch, "pack")
            await blocking(lambda: self._repo.write_pack(pack))
            await sandbox.files.upload(pack, _git.PACK_PATH)
        self.directory = await self._run(sandbox, _git.CHECK_OUT, self._repo.hash_kind, target)

    async def bring_back(self, child: AsyncGuest, index: int) -> None:
        head = await self._run(child, _git.PACK_UP, f"Attempt {index}")
        read = FileCalls(child._path, None).read(_git.PACK_PATH)
        name = f"{self._prefix}/{index}"
        with tempfile.TemporaryDirectory(prefix="forkd-repo-") as scratch:
            daemon, pack = child._client.daemon, Path(scratch, "pack")
            if not await blocking(lambda: _transfer.save(daemon, read, pack, _git.MAX_PACK_BYTES)):
                raise ArchiveError("the attempt's changes are over the limit of 1 GiB")
            await blocking(lambda: self._repo.add_branch(name, head, pack))
        self.branches[index] = name

    async def _run(self, sandbox: AsyncGuest, script: str, *arguments: str) -> str:
        args = ["/bin/sh", "-c", script, "sh", self._repo.base, *arguments]
        # Past `commands`, so that it stays out of the attempt's output.
        call = _process_calls.run_command(sandbox.id, args, 0, None, cwd=self.directory)
        result = await sandbox._client.send(call)
        if result.exit_code:
            raise ArchiveError(f"git in the sandbox: {result.stderr.strip():.1000}")
        return result.stdout.strip()
