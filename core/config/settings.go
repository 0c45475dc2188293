package config

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/forkd/forkd/core/config/document"
)

// setting is one key of the configuration.
type setting struct {
	key string
	// shownDefault and meaning are for the reference.
	shownDefault, meaning string
	// isPath makes a relative value in a file relative to that file.
	isPath bool
	// assign checks a value, which is nil when unset, and stores it.
	assign func(c *Config, value any) error
}

func (s setting) means(text string) setting {
	s.meaning = text
	return s
}

// byDefault says in words what holds when a key with no default value is unset.
func (s setting) byDefault(text string) setting {
	s.shownDefault = text
	return s
}

const pluginSettingsKey = "plugin_settings"

var settings = []setting{
	single("listen", "127.0.0.1:8889", parseListen, func(c *Config) *string { return &c.Listen }).
		means("`host:port`. A bare port is on loopback, `:port` is on every interface, and port 0 picks a free one"),
	pathSetting("tls_cert", func(c *Config) *string { return &c.TLSCert }).
		means("A PEM file with the certificate and its chain. With it, `listen` speaks [TLS](security.md#tls)"),
	pathSetting("tls_key", func(c *Config) *string { return &c.TLSKey }).
		means("A PEM file with its key, not encrypted"),
	pathSetting("data_dir", func(c *Config) *string { return &c.DataDir }).
		byDefault("`/var/lib/forkd` for root, else `$XDG_DATA_HOME/forkd` or `~/.local/share/forkd`").
		means("All state: images, snapshots and the token"),
	single("hypervisor", "auto", parseName, func(c *Config) *string { return &c.Hypervisor }).
		means("`firecracker`, `qemu` or a plugin's name. `auto` takes the best that works"),
	single("memory", "mmap", parseName, func(c *Config) *string { return &c.Memory }).
		means("`mmap`, `uffd` (Firecracker only) or a plugin's name"),
	single("storage", "auto", parseName, func(c *Config) *string { return &c.Storage }).
		means("`layers`, `files` or a plugin's name. `auto` takes `layers` where FUSE works"),
	single("network", "auto", parseName, func(c *Config) *string { return &c.Network }).
		means("`netns`, `user`, `none` or a plugin's name. `auto` takes [`netns` as root, and otherwise `user`](network.md#backends)"),
	setting{key: "dns", assign: assignResolvers}.
		byDefault("those of `/etc/resolv.conf`").
		means("The resolvers for guests' lookups: a list of addresses, each with an optional port, or `none`. A change applies once no sandbox runs and the daemon restarts"),
	single("require_kvm", "", parseSwitch, func(c *Config) **bool { return &c.RequireKVM }).
		byDefault("unset").
		means("Emulation is not a security boundary. `true` refuses to start without KVM. Unset allows emulation on loopback only. `false` allows it on any address"),
	single("jail", "", parseSwitch, func(c *Config) **bool { return &c.Jail }).
		byDefault("unset").
		means("Unset, each VMM is put in a [jail](security.md#the-jail) if the daemon is root and the host allows it. `true` refuses to start otherwise. `false` makes none"),
	single("jail_first_id", "1879048192", parseFirstID, func(c *Config) *uint32 { return &c.JailFirstID }).
		means("The first of the 32,768 uids and gids that VMMs run under. No account may have one of them"),
	single("cgroup_parent", "", parseCgroup, func(c *Config) *string { return &c.CgroupParent }).
		byDefault("the daemon's own").
		means("The [cgroup](resources.md#limits-for-each-sandbox) for VMMs, plugins and helpers, such as `/forkd`. Under cgroup v1 it is ignored, and in a pod refused"),
	pathSetting("firecracker", func(c *Config) *string { return &c.Firecracker }).
		byDefault("`PATH`, or the data directory if that has none or an old one").
		means("Path of Firecracker"),
	pathSetting("qemu", func(c *Config) *string { return &c.QEMU }).
		byDefault("`PATH`").
		means("Path of QEMU"),
	pathSetting("agent", func(c *Config) *string { return &c.Agent }).
		byDefault("beside `forkd`").
		means("Path of `forkd-agent`"),
	pathSetting("plugin_dir", func(c *Config) *string { return &c.PluginDir }).
		byDefault("`plugins` in the data directory").
		means("Holds third-party plugins, each named `forkd-plugin-KIND-NAME`"),
	setting{key: pluginSettingsKey, assign: assignPluginSettings}.
		means("A list of `KIND.NAME.key=value` for those plugins. In a variable, separate them with commas or line ends"),
	single("debian_mirror", "", parseURL, func(c *Config) *string { return &c.DebianMirror }).
		byDefault("Debian's own").
		means("URL of a Debian archive. Security updates, which hold the kernel, must be at the same URL plus `-security`"),
	setting{key: mirrorsKey, assign: assignMirrors}.
		means("A [mirror](builds.md#oci-images) for each registry, as in `docker.io: https://mirror.example`. In a variable: `docker.io=https://mirror.example`, with commas between several"),
	single("firecracker_releases", "", parseURL, func(c *Config) *string { return &c.FirecrackerReleases }).
		byDefault("Firecracker's GitHub releases").
		means("URL under which `download/VERSION/FILE` is found"),
	single("pool_size", "auto", parsePoolSize, func(c *Config) *int { return &c.PoolSize }).
		means("`auto` [keeps children ready](resources.md#the-warm-pool) for the snapshots in use. A number keeps that many of `python`, and none of others"),
	single("spare_vmms", "16", countFrom(0), func(c *Config) *int { return &c.SpareVMMs }).
		means("The most [empty VMMs](resources.md#the-warm-pool) that wait for the next spawn, fork or resume. `0` keeps none"),
	single("compact_depth", "32", countFrom(0), func(c *Config) *int { return &c.CompactDepth }).
		means("A chain with more layers than this above its base is merged in the background. `0` turns that off"),
	single("patch_bytes", "32MiB", sizeFrom(0), func(c *Config) *int64 { return &c.PatchBytes }).
		means("Children of a branch or a fork map an ancestor's memory, until the pages that they write over it add up to this. Later ones share a file of their own"),
	single("hosts", "", parseHosts, func(c *Config) *[]string { return &c.Hosts }).
		means("Names beside loopback, separated by commas, under which a daemon on loopback takes websockets"),
	single("proxy_domain", "localhost", parseDomain, func(c *Config) *string { return &c.ProxyDomain }).
		means("The domain under which each [published port](streams.md#ports) has a host name"),
	single("lease_grace_secs", "86400", countFrom(1), func(c *Config) *int { return &c.LeaseGraceSecs }).
		means("How long a sandbox is kept after its [lease](streams.md#leases) has lapsed"),
	single("log_level", "info", parseLogLevel, func(c *Config) *string { return &c.LogLevel }).
		means("`debug`, `info`, `warn` or `error`. `debug` gives the time of each API call, plugin call, request to a guest and transaction"),
	single("s3.endpoint", "", parseURL, func(c *Config) *string { return &c.S3.Endpoint }).
		byDefault("AWS's").
		means("The URL of [S3-compatible storage](stores.md#credentials)"),
	single("s3.region", "", parseText, func(c *Config) *string { return &c.S3.Region }).
		byDefault("the bucket's").
		means("Its region"),
	single("s3.access_key_id", "", parseText, func(c *Config) *string { return &c.S3.AccessKeyID }).
		byDefault("that of the `aws` command").
		means("Its access key"),
	single("s3.secret_access_key", "", parseText, func(c *Config) *string { return &c.S3.SecretAccessKey }).
		byDefault("that of the `aws` command").
		means("Its secret key"),
	single("s3.instance_role", "", parseSwitch, func(c *Config) **bool { return &c.S3.InstanceRole }).
		byDefault("unset").
		means("With `true` and no key, credentials come from the host's metadata service"),
	single("cluster.store", "", parseStore, func(c *Config) *string { return &c.Cluster.Store }).
		means("`s3://bucket/path` or `oci://registry/repository`. With it, the daemon is a node of a [cluster](cluster.md)"),
	single("cluster.node", "", parseText, func(c *Config) *string { return &c.Cluster.Node }).
		byDefault("the host's name").
		means("Its name in Kubernetes"),
	single("cluster.listen", "127.0.0.1:8890", parseListen, func(c *Config) *string { return &c.Cluster.Listen }).
		means("Where it takes the other nodes' calls"),
	single("cluster.address", "", parseListen, func(c *Config) *string { return &c.Cluster.Address }).
		byDefault("`cluster.listen`").
		means("Where they reach that"),
	single("cluster.namespace", "forkd", parseText, func(c *Config) *string { return &c.Cluster.Namespace }).
		means("The namespace of the cluster's objects"),
	pathSetting("cluster.kubeconfig", func(c *Config) *string { return &c.Cluster.Kubeconfig }).
		byDefault("the pod's service account").
		means("A file that names the API server and the credentials"),
	single("cluster.lease_secs", "40", countFrom(4), func(c *Config) *int { return &c.Cluster.LeaseSecs }).
		means("How long a node may be silent before it is lost; at least 4"),
	single("limits.cache_bytes", "20GiB", sizeFrom(0), func(c *Config) *int64 { return &c.Limits.CacheBytes }).
		means("The most that is kept of pulls that broke off, and again of a node's copies of snapshots that nothing uses"),
	single("limits.request_bytes", "16MiB", sizeFrom(1), func(c *Config) *int64 { return &c.Limits.RequestBytes }).
		means("The largest JSON request body"),
	single("limits.message_bytes", "1MiB", sizeFrom(64<<10), func(c *Config) *int64 { return &c.Limits.MessageBytes }).
		means("The largest websocket message from a client"),
	single("limits.upload_bytes", "32GiB", sizeFrom(1), func(c *Config) *int64 { return &c.Limits.UploadBytes }).
		means("The largest tar that may be sent for a [build](builds.md), once decompressed"),
	single("limits.volume_bytes", "64GiB", sizeFrom(1<<20), func(c *Config) *int64 { return &c.Limits.VolumeBytes }).
		means("The most that one [volume](volumes.md) may hold"),
	single("limits.volume_open_files", "1024", countFrom(1), func(c *Config) *int { return &c.Limits.VolumeOpenFiles }).
		means("The most files that one sandbox may have open on volumes"),
	single("limits.children", "1000", countFrom(1), func(c *Config) *int { return &c.Limits.Children }).
		means("The most children in one call"),
	single("limits.vmm_threads", "512", parseThreads, func(c *Config) *int { return &c.Limits.VMMThreads }).
		means("The most [threads and processes](resources.md#limits-for-each-sandbox) of one VMM; at least 128"),
	single("limits.output_bytes", "16MiB", sizeFrom(1), func(c *Config) *int64 { return &c.Limits.OutputBytes }).
		means("Output kept for each stream of a buffered `exec` or `eval`"),
	single("limits.child_reserve_bytes", "32MiB", sizeFrom(0), func(c *Config) *int64 { return &c.Limits.ChildReserveBytes }).
		means("Host memory that is kept free for each child to grow into, for [admission](resources.md#admission). `0` admits any number"),
	single("limits.host_reserve_bytes", "128MiB", sizeFrom(0), func(c *Config) *int64 { return &c.Limits.HostReserveBytes }).
		means("Host memory that is kept free for all else"),
	single("limits.memory_bytes", "0", sizeFrom(0), func(c *Config) *int64 { return &c.Limits.MemoryBytes }).
		means("The private memory and reserves of all children together. `0` leaves that to the host"),
	single("limits.queued", "10000", countFrom(0), func(c *Config) *int { return &c.Limits.Queued }).
		means("Calls of one tenant that may wait for capacity"),
	single("limits.open_calls", "16384", countFrom(1), func(c *Config) *int { return &c.Limits.OpenCalls }).
		means("The most calls and websockets that one tenant may have under way. Past it the answer is 429"),
	single("limits.audit_bytes", "64MiB", sizeFrom(0), func(c *Config) *int64 { return &c.Limits.AuditBytes }).
		means("The size at which the [audit log](tenants.md#the-audit-log) starts a new file. `0` keeps none"),
}

// single describes a key that takes one value. parse's error says what is accepted.
func single[T any](key, fallback string, parse func(string) (T, error), field func(*Config) *T) setting {
	return setting{key: key, shownDefault: fallback, assign: func(c *Config, value any) error {
		if _, isList := value.([]string); isList {
			return fmt.Errorf("%s takes one value, not a list", key)
		}
		text := cmp.Or(textOf(value), fallback)
		if text == "" {
			return nil
		}
		if err := document.CheckUnquoted(key, text); err != nil {
			return err
		}
		parsed, err := parse(text)
		if err != nil {
			return fmt.Errorf("%s cannot be %.200q: %w", key, text, err)
		}
		*field(c) = parsed
		return nil
	}}
}

func pathSetting(key string, field func(*Config) *string) setting {
	s := single(key, "", parsePath, field)
	s.isPath = true
	return s
}

func textOf(value any) string {
	if value == nil {
		return ""
	}
	return strings.TrimSpace(fmt.Sprint(value))
}

// keysFrom lists the keys that start with prefix.
func keysFrom(prefix string) (keys []string) {
	for _, s := range settings {
		if strings.HasPrefix(s.key, prefix) {
			keys = append(keys, s.key)
		}
	}
	return keys
}
