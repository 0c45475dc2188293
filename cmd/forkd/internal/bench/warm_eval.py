"""Prints the milliseconds of warm evals, and of bare HTTP round trips in turn with them."""

import http.client
import json
import os
import sys
import time
from collections.abc import Callable

from forkd import Sandbox

sandbox = Sandbox.connect(sys.argv[1])
connection = http.client.HTTPConnection(os.environ["FORKD_URL"].removeprefix("http://"))


def round_trip() -> None:
    connection.request("GET", "/healthz")
    connection.getresponse().read()


def milliseconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return (time.perf_counter() - began) * 1000


rounds = [
    (milliseconds(lambda: sandbox.eval("1")), milliseconds(round_trip))
    for _ in range(int(sys.argv[2]))
]
json.dump(rounds, sys.stdout)
