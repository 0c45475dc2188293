"""The routes of tenants, pools and capacity, each as a function that builds a Call. No I/O."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from forkd._calls import given, segment
from forkd._wire import Call, Json

_TENANTS = "/v1/tenants"


def create(name: str, grant: Mapping[str, Any]) -> Call[Json]:
    return Call("POST", _TENANTS, {"name": name, **given(grant)})


def list_all() -> Call[list[Json]]:
    return Call("GET", _TENANTS)


def get(name: str) -> Call[Json]:
    return Call("GET", _path(name))


def update(name: str, grant: Mapping[str, Any]) -> Call[Json]:
    """A quota that is None is removed."""
    unlimited = [key for key, value in grant.items() if value is None and key != "network"]
    return Call("PATCH", _path(name), given({**grant, "unlimited": unlimited or None}), long=True)


def delete(name: str) -> Call[None]:
    return Call("DELETE", _path(name), long=True)


def issue_token(name: str, revoke_others: bool) -> Call[Json]:
    return Call("POST", _path(name) + "/tokens", {"revoke_others": revoke_others})


def revoke_token(name: str, token_id: str) -> Call[None]:
    return Call("DELETE", f"{_path(name)}/tokens/{segment(token_id)}")


def share_snapshot(tag: str, shared: bool) -> Call[Json]:
    return Call("PATCH", f"/v1/snapshots/{segment(tag)}", {"shared": shared})


def capacity() -> Call[Json]:
    return Call("GET", "/v1/capacity")


def _path(name: str) -> str:
    return f"{_TENANTS}/{segment(name)}"


def list_pools() -> Call[list[Json]]:
    return Call("GET", "/v1/pools")


def set_pool_size(tag: str, size: int) -> Call[Json]:
    return Call("PUT", f"/v1/pools/{segment(tag)}", {"size": size})
