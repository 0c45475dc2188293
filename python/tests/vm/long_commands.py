"""Runs a command that outlasts the 60 s limits of the clients and the daemon, in every way."""

import asyncio
import subprocess

from forkd import AsyncSandbox, Sandbox

COMMAND = "sleep 70; echo done"


async def main(sb):
    twin = await AsyncSandbox.connect(sb.id)
    shell = ["forkd", "exec", "--timeout-secs=600", sb.id, "--", "sh", "-c", COMMAND]
    results = await asyncio.gather(
        asyncio.to_thread(sb.commands.run, COMMAND, timeout=600),
        asyncio.to_thread(sb.commands.run, COMMAND, timeout=600, on_stdout=len),
        asyncio.to_thread(subprocess.run, shell, stdout=subprocess.PIPE, text=True),
        twin.commands.run(COMMAND, timeout=600),
        twin.commands.run(COMMAND, timeout=600, on_stdout=len),
    )
    print(*(result.stdout for result in results), sep="", end="")


with Sandbox() as sandbox:
    asyncio.run(main(sandbox))
