import asyncio
import json
import os

import pytest
from mcp import ClientSession, StdioServerParameters, stdio_client

pytestmark = pytest.mark.usefixtures("daemon")

OF_THE_RUST_FORKD = {
    *("list_snapshots", "create_snapshot", "spawn_sandboxes", "list_sandboxes", "get_sandbox"),
    *("kill_sandbox", "branch_sandbox", "exec_command", "eval_code", "ping_sandbox"),
    "wait_for_text",
}
PICTURE = """
class Picture:
    def _repr_png_(self): return b'\\x89PNG'
Picture()
"""


async def use_every_tool(session):
    unused = {tool.name for tool in (await session.list_tools()).tools}
    assert unused > OF_THE_RUST_FORKD

    async def reply(name, **arguments):
        unused.discard(name)
        return await session.call_tool(name, arguments)

    async def call(name, **arguments):
        result = await reply(name, **arguments)
        assert not result.is_error, result.content
        return json.loads(result.content[0].text)

    async def refusal(name, **arguments):
        result = await reply(name, **arguments)
        assert result.is_error
        return result.content[0].text

    await call("create_snapshot", **{"tag": "warm", "from": "python", "warm": "x = 1"})
    assert "warm" in [each["tag"] for each in await call("list_snapshots")]
    [made] = await call("spawn_sandboxes", snapshot_tag="warm", checkpoints=True, prewarm=False)
    at = {"sandbox_id": made["id"]}
    assert (await call("ping_sandbox", **at))["pong"]
    assert (await call("get_sandbox", **at))["checkpoints"] == 32

    text = "é" * 10_000 + "!" + "€" * 5_000
    await call("write_file", **at, path="/srv/a/long", content=text)
    pages = [{"next_offset": 0, "content": ""}]
    while "next_offset" in pages[-1]:
        offset = pages[-1]["next_offset"]
        pages.append(await call("read_file", **at, path="/srv/a/long", offset=offset))
    assert ("".join(page["content"] for page in pages), len(pages)) == (text, 4)
    assert [each["name"] for each in await call("list_files", **at, path="/srv/a")] == ["long"]
    assert "not UTF-8 text" in await refusal("read_file", **at, path="/bin/sh")
    assert (await call("wait_for_text", **at, path="/srv/a/long", marker="é!€"))["found"]
    missing = await call("wait_for_text", **at, path="/srv/none", marker="a", timeout_secs=0.5)
    assert not missing["found"]

    flood = await call("exec_command", **at, args=["seq", "100000"])
    assert flood["truncated"]
    assert len(flood["stdout"]) < 17_000
    assert flood["stdout"].endswith("\n100000\n")
    assert (await reply("eval_code", **at, code=PICTURE)).content[1].mime_type == "image/png"

    assert (await call("exec_command", **at, args=["absent"]))["exit_code"] == 127
    await call("exec_command", **at, command=r"printf 'caf\351' >/tmp/latin")
    assert "not UTF-8 text" in await refusal("read_file", **at, path="/tmp/latin")
    [earlier] = await call("fork_sandbox", **at, at=1)
    assert "no such file" in await refusal("read_file", sandbox_id=earlier["id"], path="/tmp/latin")

    candidates = ["false", "rm -r /srv/a"]
    assert (await call("explore", **at, candidates=candidates))["winner"] == 1
    assert await call("list_files", **at, path="/srv") == []
    assert (await call("get_history", **at))[0]["text"] == "seq 100000"
    await call("undo", **at)
    [fork] = await call("fork_sandbox", **at, checkpoints=False)
    listed = await call("exec_command", sandbox_id=fork["id"], command="ls /srv | cat")
    assert listed["stdout"] == "a\n"
    await call("write_file", sandbox_id=fork["id"], path="/srv/a/new", content="text\n")
    [change] = await call("diff", sandbox_id=fork["id"], path="/srv")
    assert change == {"path": "/srv/a/new", "change": "added", "patch": "@@ -0,0 +1,1 @@\n+text\n"}
    assert (await call("merge", **at, **{"from": fork["id"]}))["applied"][0]["change"] == "added"
    assert (await call("branch_sandbox", **at, tag="saved", mode=None))["tag"] == "saved"

    for each in await call("list_sandboxes"):
        killed = await call("kill_sandbox", sandbox_id=each["id"])
        assert killed == {"id": each["id"], "killed": True}
    assert "not found" in await refusal("wait_for_text", **at, path="/a", marker="a")
    assert "timeout" in await refusal("eval_code", **at, code="x", timeout=5)
    assert unused == set()


def test_the_official_client_can_use_every_tool():
    async def main():
        server = StdioServerParameters(command="forkd", args=["mcp"], env=dict(os.environ))
        async with stdio_client(server) as streams, ClientSession(*streams) as session:
            await session.initialize()
            await use_every_tool(session)

    asyncio.run(main())
