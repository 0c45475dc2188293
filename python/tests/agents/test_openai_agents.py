import asyncio
import io
import json
from pathlib import Path

import pytest
from agents.sandbox import Manifest
from agents.sandbox.entries import File
from agents.sandbox.errors import ExecTimeoutError, WorkspaceReadNotFoundError
from agents.sandbox.snapshot import LocalSnapshotSpec

from forkd import Sandbox
from forkd.integrations.openai_agents import ForkdSandboxClient, ForkdSandboxClientOptions


def test_a_saved_session_keeps_its_processes(controller, tmp_path):
    entries = {"note": File(content=b"given"), "key": File(content=b"sesame", ephemeral=True)}

    def saved_tags():
        return [s["tag"] for s in controller.list_snapshots() if s["tag"].startswith("agents-")]

    async def main():
        client = ForkdSandboxClient()
        session = await client.create(
            manifest=Manifest(entries=entries),
            snapshot=LocalSnapshotSpec(base_path=tmp_path),
            options=ForkdSandboxClientOptions(env={"A": "set"}, network={"allow": []}),
        )
        async with session:
            assert (await session.exec("cat note; echo $A")).stdout == b"givenset\n"
            assert (await session.exec("id -un", user="user")).stdout == b"user\n"
            await session.write(Path("made"), io.BytesIO(b"\xff"))
            pid = int((await session.exec("sleep 999 & echo $!")).stdout)
            with pytest.raises(WorkspaceReadNotFoundError):
                await session.read(Path("none"))
            with pytest.raises(ExecTimeoutError):
                await session.exec("sleep 99", timeout=1)
        await client.delete(session)
        assert controller.list_sandboxes() == []
        [first] = saved_tags()
        with Sandbox(first) as saved:
            assert [each.name for each in saved.files.list("/workspace")] == ["made", "note"]

        stored = json.dumps(client.serialize_session_state(session.state))
        other = ForkdSandboxClient()
        async with await other.resume(other.deserialize_session_state(json.loads(stored))) as again:
            assert (await again.exec(f"cat /proc/{pid}/comm key")).stdout == b"sleep\nsesame"
            assert (await again.read(Path("made"))).read() == b"\xff"
        assert len(saved_tags()) == 1
        assert first not in saved_tags()

    asyncio.run(main())
    assert controller.list_sandboxes() == []


def test_a_sandbox_that_survives_is_used_again(controller):
    async def main():
        client = ForkdSandboxClient()
        session = await client.create(options=ForkdSandboxClientOptions(preemptible=True))
        await session.start()
        await session.exec("touch made")
        async with await client.resume(session.state) as again:
            assert (await again.exec("ls")).stdout == b"made\n"
            assert [each["preemptible"] for each in controller.list_sandboxes()] == [True]

    asyncio.run(main())
