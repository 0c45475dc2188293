"""The whole client in one program, as a user writes it: plainly, and with asyncio."""

import asyncio

import pytest

from forkd import AsyncSandbox, Sandbox

pytestmark = pytest.mark.usefixtures("daemon")

MAKEFILE = "all:\n\t@cat a.txt\n"
BUILT = "make: Entering directory '/srv/app'\ntextmake: Leaving directory '/srv/app'\n"
TOTAL = "499999500000"


def test_plainly():
    with Sandbox() as sb:
        assert sb.eval("table = np.arange(10**6)") is None
        sb.files.write("/srv/app/a.txt", "text")
        assert sb.commands.run("ls /srv/app").stdout == "a.txt\n"

        sb.files.write("/srv/app/Makefile", MAKEFILE)
        build = sb.commands.start("make -C /srv/app")
        assert "".join(chunk.text for chunk in build) == BUILT

        with sb.fork(2) as children:
            assert children.map(lambda child: child.eval("int(table.sum())")) == [TOTAL] * 2

        tag = sb.branch()
        sb.eval("del table")
        sb.rollback(tag)
        sb.pause()
        with Sandbox(tag) as later:
            assert later.eval("int(table.sum())") == sb.eval("int(table.sum())") == TOTAL


def test_with_asyncio():
    async def main():
        async with AsyncSandbox() as sb:
            assert await sb.eval("table = np.arange(10**6)") is None
            await sb.files.write("/srv/app/a.txt", "text")
            assert (await sb.commands.run("ls /srv/app")).stdout == "a.txt\n"

            await sb.files.write("/srv/app/Makefile", MAKEFILE)
            build = await sb.commands.start("make -C /srv/app")
            assert "".join([chunk.text async for chunk in build]) == BUILT

            async with sb.fork(2) as children:
                totals = await children.map(lambda child: child.eval("int(table.sum())"))
            assert totals == [TOTAL] * 2

            tag = await sb.branch()
            await sb.eval("del table")
            await sb.rollback(tag)
            await sb.pause()
            async with AsyncSandbox(tag) as later:
                assert await later.eval("int(table.sum())") == TOTAL
            assert await sb.eval("int(table.sum())") == TOTAL

    asyncio.run(main())
