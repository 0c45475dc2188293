"""The types of keyword arguments."""

from collections.abc import Mapping, Sequence

from typing_extensions import Required, TypedDict

from forkd._calls import StrPath


class NetworkPolicy(TypedDict, total=False):
    """Entries are `host`, `*.host` or a CIDR, with an optional `:port`. `deny` wins."""

    allow: Sequence[str]
    deny: Sequence[str]


class Secret(TypedDict):
    """A value that the guest can send to `hosts`, and never sees."""

    value: str
    hosts: Sequence[str]


class Mount(TypedDict, total=False):
    """The volume `name`, or the administrator's directory `host_path`, at a guest's `path`."""

    path: Required[StrPath]
    name: str
    host_path: StrPath
    read_only: bool


class SpawnOptions(TypedDict, total=False):
    """The keywords of whatever starts sandboxes."""

    env: Mapping[str, str] | None
    labels: Mapping[str, str] | None
    reseed: bool
    cold: bool
    vcpus: int | None
    memory_mib: int | None
    disk_mib: int | None
    checkpoints: bool | int | None
    tentative: bool
    self_fork_limit: int | None
    ttl_secs: float | None
    idle_pause_secs: float | None
    preemptible: bool | None
    lease_secs: float | None
    network: NetworkPolicy | None
    secrets: Mapping[str, Secret] | None
    volumes: Sequence[Mount] | None
    memory_limit_mib: int | None
    cpu_limit: float | None
    disk_mib_per_sec: float | None
    disk_iops: int | None
    network_mib_per_sec: float | None
    wait_secs: float | None
    per_child_netns: bool
    prewarm: bool
    live_fork: bool
    hugepages: bool


class TenantOptions(TypedDict, total=False):
    """What a tenant may have at once, where None is no limit, and the most that it may reach."""

    max_sandboxes: int | None
    max_memory_mib: int | None
    max_disk_mib: int | None
    max_cpu: float | None
    network: NetworkPolicy


class BuildOptions(TypedDict, total=False):
    """The keywords of `Snapshot.build` that go to the daemon as they are."""

    image_name: str | None
    registry_auth: Mapping[str, str] | None
    registry_auths: Mapping[str, Mapping[str, str]] | None
    debian: str | None
    build_args: Mapping[str, str] | None
    target: str | None
    entrypoint: bool
    env: Mapping[str, str] | None
    workdir: StrPath | None
    user: str | None
    warm: str | None
    start: str | None
    ready: str | None
    ready_timeout_secs: float | None
    no_cache: bool
    vcpus: int | None
    memory_mib: int | None
    disk_mib: int | None
    labels: Mapping[str, str] | None
