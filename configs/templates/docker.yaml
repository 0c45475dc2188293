# Docker Engine, running, with Compose and BuildKit. A Compose file is built on this.
tag: docker
debian: trixie
memory: 2GiB
disk: 20GiB
packages: [docker.io, docker-cli, docker-compose, docker-buildx, iptables, kmod, xz-utils]
run:
  # overlay2 cannot stand on the root's overlay, so Docker's files go beside it.
  # Below the workload's cgroup, containers are limited and renewed as commands are.
  - |
    set -e
    rm -rf /var/lib/docker
    mkdir -p /etc/docker /run/forkd/disk/docker
    ln -s /run/forkd/disk/docker /var/lib/docker
    echo '{"cgroup-parent": "/workload/docker", "log-driver": "local"}' >/etc/docker/daemon.json
    printf 'version = 2\nroot = "/var/lib/docker/containerd"\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' >/etc/containerd/config.toml
# dockerd would give a containerd of its own 15 s to start, which a busy host exceeds.
start: |
  containerd --log-level warn &
  until test -S /run/containerd/containerd.sock; do kill -0 $! || exit; sleep 0.2; done
  exec dockerd --log-level warn --containerd /run/containerd/containerd.sock
ready: test -S /run/docker.sock && curl -fs --unix-socket /run/docker.sock http://docker/_ping
