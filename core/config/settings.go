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
	// isPath makes a relative value in a file relative to that file.
	isPath bool
	// assign checks a value, which is nil when unset, and stores it.
	assign func(c *Config, value any) error
}

const pluginSettingsKey = "plugin_settings"

var settings = []setting{
	single("listen", "127.0.0.1:8889", parseListen, func(c *Config) *string { return &c.Listen }),
	pathSetting("tls_cert", func(c *Config) *string { return &c.TLSCert }),
	pathSetting("tls_key", func(c *Config) *string { return &c.TLSKey }),
	pathSetting("data_dir", func(c *Config) *string { return &c.DataDir }),
	single("hypervisor", "auto", parseName, func(c *Config) *string { return &c.Hypervisor }),
	single("memory", "mmap", parseName, func(c *Config) *string { return &c.Memory }),
	single("storage", "auto", parseName, func(c *Config) *string { return &c.Storage }),
	single("network", "auto", parseName, func(c *Config) *string { return &c.Network }),
	{key: "dns", assign: assignResolvers},
	single("require_kvm", "", parseSwitch, func(c *Config) **bool { return &c.RequireKVM }),
	single("jail", "", parseSwitch, func(c *Config) **bool { return &c.Jail }),
	single("jail_first_id", "1879048192", parseFirstID, func(c *Config) *uint32 { return &c.JailFirstID }),
	single("cgroup_parent", "", parseCgroup, func(c *Config) *string { return &c.CgroupParent }),
	pathSetting("firecracker", func(c *Config) *string { return &c.Firecracker }),
	pathSetting("qemu", func(c *Config) *string { return &c.QEMU }),
	pathSetting("agent", func(c *Config) *string { return &c.Agent }),
	pathSetting("plugin_dir", func(c *Config) *string { return &c.PluginDir }),
	{key: pluginSettingsKey, assign: assignPluginSettings},
	single("debian_mirror", "", parseURL, func(c *Config) *string { return &c.DebianMirror }),
	{key: mirrorsKey, assign: assignMirrors},
	single("firecracker_releases", "", parseURL, func(c *Config) *string { return &c.FirecrackerReleases }),
	single("pool_size", "auto", parsePoolSize, func(c *Config) *int { return &c.PoolSize }),
	single("spare_vmms", "16", countFrom(0), func(c *Config) *int { return &c.SpareVMMs }),
	single("compact_depth", "32", countFrom(0), func(c *Config) *int { return &c.CompactDepth }),
	single("patch_bytes", "32MiB", sizeFrom(0), func(c *Config) *int64 { return &c.PatchBytes }),
	single("hosts", "", parseHosts, func(c *Config) *[]string { return &c.Hosts }),
	single("proxy_domain", "localhost", parseDomain, func(c *Config) *string { return &c.ProxyDomain }),
	single("lease_grace_secs", "86400", countFrom(1), func(c *Config) *int { return &c.LeaseGraceSecs }),
	single("log_level", "info", parseLogLevel, func(c *Config) *string { return &c.LogLevel }),
	single("s3.endpoint", "", parseURL, func(c *Config) *string { return &c.S3.Endpoint }),
	single("s3.region", "", parseText, func(c *Config) *string { return &c.S3.Region }),
	single("s3.access_key_id", "", parseText, func(c *Config) *string { return &c.S3.AccessKeyID }),
	single("s3.secret_access_key", "", parseText, func(c *Config) *string { return &c.S3.SecretAccessKey }),
	single("s3.instance_role", "", parseSwitch, func(c *Config) **bool { return &c.S3.InstanceRole }),
	single("cluster.store", "", parseStore, func(c *Config) *string { return &c.Cluster.Store }),
	single("cluster.node", "", parseText, func(c *Config) *string { return &c.Cluster.Node }),
	single("cluster.listen", "127.0.0.1:8890", parseListen, func(c *Config) *string { return &c.Cluster.Listen }),
	single("cluster.address", "", parseListen, func(c *Config) *string { return &c.Cluster.Address }),
	single("cluster.namespace", "forkd", parseText, func(c *Config) *string { return &c.Cluster.Namespace }),
	pathSetting("cluster.kubeconfig", func(c *Config) *string { return &c.Cluster.Kubeconfig }),
	single("cluster.lease_secs", "40", countFrom(4), func(c *Config) *int { return &c.Cluster.LeaseSecs }),
	single("limits.cache_bytes", "20GiB", sizeFrom(0), func(c *Config) *int64 { return &c.Limits.CacheBytes }),
	single("limits.request_bytes", "16MiB", sizeFrom(1), func(c *Config) *int64 { return &c.Limits.RequestBytes }),
	single("limits.message_bytes", "1MiB", sizeFrom(64<<10), func(c *Config) *int64 { return &c.Limits.MessageBytes }),
	single("limits.upload_bytes", "32GiB", sizeFrom(1), func(c *Config) *int64 { return &c.Limits.UploadBytes }),
	single("limits.volume_bytes", "64GiB", sizeFrom(1<<20), func(c *Config) *int64 { return &c.Limits.VolumeBytes }),
	single("limits.volume_open_files", "1024", countFrom(1), func(c *Config) *int { return &c.Limits.VolumeOpenFiles }),
	single("limits.children", "1000", countFrom(1), func(c *Config) *int { return &c.Limits.Children }),
	single("limits.vmm_threads", "512", parseThreads, func(c *Config) *int { return &c.Limits.VMMThreads }),
	single("limits.output_bytes", "16MiB", sizeFrom(1), func(c *Config) *int64 { return &c.Limits.OutputBytes }),
	single("limits.child_reserve_bytes", "32MiB", sizeFrom(0), func(c *Config) *int64 { return &c.Limits.ChildReserveBytes }),
	single("limits.host_reserve_bytes", "128MiB", sizeFrom(0), func(c *Config) *int64 { return &c.Limits.HostReserveBytes }),
	single("limits.memory_bytes", "0", sizeFrom(0), func(c *Config) *int64 { return &c.Limits.MemoryBytes }),
	single("limits.queued", "10000", countFrom(0), func(c *Config) *int { return &c.Limits.Queued }),
	single("limits.open_calls", "16384", countFrom(1), func(c *Config) *int { return &c.Limits.OpenCalls }),
	single("limits.audit_bytes", "64MiB", sizeFrom(0), func(c *Config) *int64 { return &c.Limits.AuditBytes }),
}

// single describes a key that takes one value. parse's error says what is accepted.
func single[T any](key, fallback string, parse func(string) (T, error), field func(*Config) *T) setting {
	return setting{key: key, assign: func(c *Config, value any) error {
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
