"""Copies a git repository into a sandbox, and brings what was done there back as branches."""

import re
import secrets
import tempfile

from forkd import _git, _process_calls
from forkd._async.guest import AsyncGuest
from forkd._asyncio.concurrency import blocking
from forkd._calls import StrPath
from forkd._errors import ArchiveError
from forkd._file_calls import FileCalls, guest_path

_PACK_PATH = "/tmp/forkd-repo.pack"


class AsyncRepoCopy:
    """`directory` is the copy's path in the guest, and `branches` has those that came back."""

    def __init__(self, repo: _git.Repo) -> None:
        self._repo = repo
        self._prefix = f"forkd/{secrets.token_hex(3)}"
        self.directory: str | None = None
        self.branches: dict[int, str] = {}

    async def check_out(self, sandbox: AsyncGuest, path: StrPath | None) -> None:
        target = "" if path is None else guest_path(path)
        with tempfile.TemporaryFile() as pack:
            await blocking(lambda: self._repo.write_pack(pack))
            pack.seek(0)
            await sandbox.files.write(_PACK_PATH, pack)
        self.directory = await self._run(sandbox, "check_out", target)

    async def bring_back(self, child: AsyncGuest, index: int) -> None:
        head = await self._run(child, "pack_changes", f"Attempt {index}")
        if not re.fullmatch("[0-9a-f]{40,64}", head):
            raise ArchiveError("git in the sandbox named no commit")
        name, read = f"{self._prefix}/{index}", FileCalls(child._path, None).read(_PACK_PATH)
        await blocking(lambda: self._repo.add_branch(name, head, child._client.daemon, read))
        self.branches[index] = name

    async def _run(self, sandbox: AsyncGuest, *arguments: str) -> str:
        script = _git.script("git_guest.sh")
        args = ["/bin/sh", "-c", script, "sh", _PACK_PATH, self._repo.base, *arguments]
        # Past `commands`, so that it stays out of the attempt's output.
        call = _process_calls.run_command(sandbox.id, args, 0, None, cwd=self.directory)
        result = await sandbox._client.send(call)
        if result.exit_code:
            raise ArchiveError(f"git in the sandbox: {result.stderr.strip():.1000}")
        return result.stdout.strip()
