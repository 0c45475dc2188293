# Every key, at its default. docs/reference/configuration.md describes them.
# Use it with: forkd serve --config configs/forkd.yaml

listen: 127.0.0.1:8889
# tls_cert: /etc/forkd/cert.pem
# tls_key: /etc/forkd/key.pem
# data_dir: ~/.local/share/forkd
log_level: info

hypervisor: auto
memory: mmap
storage: auto
network: auto

# Unset, guests' lookups go to the host's resolvers.
# dns: [192.0.2.53, "192.0.2.54:5353"]

pool_size: auto
spare_vmms: 16
compact_depth: 32
patch_bytes: 32MiB
lease_grace_secs: 86400

# Behind a reverse proxy: the names that it passes on.
# hosts: forkd.example.com
proxy_domain: localhost

# Unset, a host without KVM emulates, and then listens only on loopback.
# require_kvm: true

# Unset, VMMs are put in jails if the daemon is root. They run under the 32,768 ids from the first on.
# jail: true
jail_first_id: 1879048192

# Unset, VMMs are in the daemon's own cgroup, or beneath it.
# cgroup_parent: /forkd

# Unset, these programs are searched for.
# firecracker: /usr/local/bin/firecracker
# qemu: /usr/bin/qemu-system-x86_64
# agent: /usr/local/bin/forkd-agent

# plugin_dir: ~/.local/share/forkd/plugins
# plugin_settings:
#   - storage.zfs.pool=tank/forkd

# Where forkd setup downloads from, if not the official sites.
# debian_mirror: http://mirror.example/debian
# firecracker_releases: https://mirror.example/firecracker/releases

# A build asks a registry's mirror first.
# registry_mirrors:
#   docker.io: https://mirror.example

# Unset, these come from the variables and the files of the aws command.
# s3:
#   endpoint: https://s3.example
#   region: eu-north-1
#   access_key_id: KEY
#   secret_access_key: SECRET
#   instance_role: true

# With a store, the daemon is a node of a cluster.
cluster:
  # store: s3://bucket/forkd
  # node: worker-1
  listen: 127.0.0.1:8890
  # address: 192.0.2.1:8890
  namespace: forkd
  # kubeconfig: /etc/forkd/kubeconfig
  lease_secs: 40

limits:
  cache_bytes: 20GiB
  request_bytes: 16MiB
  message_bytes: 1MiB
  upload_bytes: 32GiB
  volume_bytes: 64GiB
  volume_open_files: 1024
  children: 1000
  vmm_threads: 512
  output_bytes: 16MiB
  child_reserve_bytes: 32MiB
  # Host memory that is kept free for all that is not a child.
  host_reserve_bytes: 128MiB
  # The private memory and reserves of all children together. 0 leaves that to the host.
  memory_bytes: 0
  # Calls of one tenant that may wait for capacity.
  queued: 10000
  open_calls: 16384
  # The size at which audit.log starts a new file. 0 keeps no log.
  audit_bytes: 64MiB
