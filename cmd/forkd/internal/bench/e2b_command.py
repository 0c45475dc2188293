"""Prints the milliseconds of a login shell through E2B's SDK, and through forkd's in turn."""

import importlib
import json
import sys
import time
from collections.abc import Callable

from forkd import Sandbox

theirs = importlib.import_module("e2b").Sandbox.connect(sys.argv[1])
ours = Sandbox.connect(sys.argv[1])
LOGIN_SHELL = ["/bin/bash", "-l", "-c", "echo hello"]


def milliseconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1000


rounds = [
    (
        milliseconds(lambda: theirs.commands.run(LOGIN_SHELL[-1])),
        milliseconds(lambda: ours.commands.run(LOGIN_SHELL, user="user")),
    )
    for _ in range(int(sys.argv[2]))
]
json.dump(rounds, sys.stdout)
