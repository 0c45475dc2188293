"""The routes of volumes, each as a function that builds a Call. No I/O."""

from __future__ import annotations

from forkd._calls import segment
from forkd._records import VolumeInfo, from_json
from forkd._wire import Call, Json


def create(name: str) -> Call[Json]:
    return Call("POST", "/v1/volumes", {"name": name})


def names() -> Call[list[str]]:
    call: Call[list[Json]] = Call("GET", "/v1/volumes")
    return call.then(lambda volumes: [volume["name"] for volume in volumes])


def info(name: str) -> Call[VolumeInfo]:
    call: Call[Json] = Call("GET", volume_path(name))
    return call.then(lambda reply: from_json(VolumeInfo, reply))


def clone(source: str, name: str) -> Call[Json]:
    return Call("POST", volume_path(source) + "/clone", {"name": name}, long=True)


def delete(name: str) -> Call[None]:
    return Call("DELETE", volume_path(name), long=True)


def volume_path(name: str) -> str:
    return f"/v1/volumes/{segment(name)}"
