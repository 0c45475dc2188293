"""Prints the milliseconds of a case's two calls, made in turn. Its arguments: CASE ID ROUNDS."""

import http.client
import importlib
import json
import os
import sys
import time
from collections.abc import Callable

from forkd import Sandbox

LOGIN_SHELL = ["/bin/bash", "-l", "-c", "echo hello"]
Call = Callable[[], object]


def eval_and_round_trip(ours: Sandbox) -> tuple[Call, Call]:
    connection = http.client.HTTPConnection(os.environ["FORKD_URL"].removeprefix("http://"))

    def round_trip() -> None:
        connection.request("GET", "/healthz")
        connection.getresponse().read()

    return lambda: ours.eval("1"), round_trip


def login_shells(ours: Sandbox) -> tuple[Call, Call]:
    theirs = importlib.import_module("e2b").Sandbox.connect(ours.id)
    return (
        lambda: theirs.commands.run(LOGIN_SHELL[-1]),
        lambda: ours.commands.run(LOGIN_SHELL, user="user"),
    )


def milliseconds(call: Call) -> float:
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1000


case, sandbox_id, rounds = sys.argv[1:]
calls = {"eval": eval_and_round_trip, "e2b": login_shells}[case](Sandbox.connect(sandbox_id))
json.dump([[milliseconds(call) for call in calls] for _ in range(int(rounds))], sys.stdout)
