// Package config reads forkd's settings from flags, FORKD_* variables and a
// YAML, TOML or JSON file, in that order of precedence.
package config

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"
	"github.com/spf13/viper"

	"github.com/forkd/forkd/core/errdefs"
)

// Config holds every setting, checked and with defaults filled in. Its paths are absolute.
type Config struct {
	// Listen is the daemon's host:port. Port 0 picks a free one.
	Listen string
	// TLSCert and TLSKey are PEM files for that address, or both empty.
	TLSCert, TLSKey string
	// DataDir holds all state.
	DataDir string
	// Hypervisor, Memory, Storage and Network name the backends. Only their shape is checked here.
	Hypervisor, Memory, Storage, Network string
	// DNS lists the resolvers for guests' lookups, with commas between them, or is "none", or empty for the host's.
	DNS string
	// RequireKVM is nil when unset, which differs from both true and false.
	RequireKVM *bool
	// Jail is nil when unset: VMMs are then put in jails where the host allows it.
	Jail *bool
	// JailFirstID starts the JailIDs uids and gids that VMMs run under.
	JailFirstID uint32
	// CgroupParent is the cgroup that holds all that outlives the daemon, or empty for the daemon's own.
	CgroupParent string
	// Firecracker, QEMU and Agent are paths of programs, or empty to search for them.
	Firecracker, QEMU, Agent string
	// PluginDir holds third-party plugins.
	PluginDir string
	// PluginSettings holds their settings, as "KIND.NAME.key=value".
	PluginSettings []string
	// DebianMirror and FirecrackerReleases are URLs, or empty for the official ones.
	DebianMirror, FirecrackerReleases string
	// RegistryMirrors has, by a registry's host, the mirror to ask first.
	RegistryMirrors map[string]string
	// CompactDepth is the most layers above a base that are left unmerged. 0 is any number.
	CompactDepth int
	// PoolSize is how many children of the default snapshot are kept ready, or AutoPool.
	PoolSize int
	// SpareVMMs is the most empty VMMs that are kept for the next restores.
	SpareVMMs int
	// PatchBytes is the most memory that the children of a snapshot write over an ancestor's file, together.
	PatchBytes int64
	// Hosts are the names, beside loopback, under which a daemon on loopback takes websockets.
	Hosts []string
	// ProxyDomain is the domain under which each published port has a host name.
	ProxyDomain string
	// LeaseGraceSecs is how long a sandbox is kept after its lease has lapsed.
	LeaseGraceSecs int
	// LogLevel is debug, info, warn or error.
	LogLevel string
	S3       S3
	Cluster  Cluster
	// Limits bounds what callers may ask for.
	Limits Limits
}

// JailIDs is how many uids and gids are set aside for VMMs.
const JailIDs = 1 << 15

// Limits bounds what callers may ask for.
type Limits struct {
	// RequestBytes is the largest JSON request body.
	RequestBytes int64
	// MessageBytes is the largest websocket message from a client.
	MessageBytes int64
	// UploadBytes is the largest tar that may be sent for a build.
	UploadBytes int64
	// VolumeBytes is the most that one volume may hold.
	VolumeBytes int64
	// VolumeOpenFiles is the most files that one sandbox may have open on volumes.
	VolumeOpenFiles int
	// Children is the most children in one call.
	Children int
	// VMMThreads is the most threads and processes of one VMM.
	VMMThreads int
	// OutputBytes is how much of each stream a buffered exec or eval keeps.
	OutputBytes int64
	// ChildReserveBytes is the host memory that is kept free for each child to grow into. 0 admits any number.
	ChildReserveBytes int64
	// HostReserveBytes is the host memory that is kept free for all else.
	HostReserveBytes int64
	// MemoryBytes bounds the private memory and the reserves of all children. 0 leaves that to the host.
	MemoryBytes int64
	// Queued is the most calls of one tenant that may wait for capacity.
	Queued int
	// OpenCalls is for each tenant.
	OpenCalls int
	// AuditBytes is the size at which the audit log starts a new file. 0 keeps none.
	AuditBytes int64
	// CacheBytes bounds what is kept of broken pulls, and a node's copies of snapshots that it does not use.
	CacheBytes int64
}

// SettingsFor returns one plugin's entries of PluginSettings, by key.
func (c Config) SettingsFor(kind, name string) map[string]string {
	found := map[string]string{}
	for _, entry := range c.PluginSettings {
		if pair, ok := strings.CutPrefix(entry, kind+"."+name+"."); ok {
			key, value, _ := strings.Cut(pair, "=")
			found[key] = value
		}
	}
	return found
}

// Load reads the settings. An empty file means $FORKD_CONFIG, or else none.
// flags may be nil; a flag that was given sets the key of its name, with - for _.
// Every mistake is an errdefs.Invalid that says where it is.
func Load(file string, flags *pflag.FlagSet) (Config, error) {
	layers := viper.New()
	if file = cmp.Or(file, os.Getenv("FORKD_CONFIG")); file != "" {
		values, err := readFile(file)
		if err != nil {
			return Config{}, errdefs.Invalid.Errorf("%w", err)
		}
		if err := layers.MergeConfigMap(values); err != nil {
			return Config{}, err
		}
	}
	var c Config
	for _, s := range settings {
		if err := s.load(&c, layers, flags); err != nil {
			return Config{}, err
		}
	}
	if c.DataDir = cmp.Or(c.DataDir, DefaultDataDir()); c.DataDir == "" {
		return Config{}, errdefs.Invalid.Errorf("this user has no home directory to keep data in: set data_dir or FORKD_DATA_DIR")
	}
	if (c.TLSCert == "") != (c.TLSKey == "") {
		return Config{}, errdefs.Invalid.Errorf("tls_cert and tls_key go together: set both or neither")
	}
	c.PluginDir = cmp.Or(c.PluginDir, filepath.Join(c.DataDir, "plugins"))
	return c, nil
}

func (s setting) load(c *Config, layers *viper.Viper, flags *pflag.FlagSet) error {
	// The file's values have been checked, so only a variable or a flag can be at fault.
	origin := "FORKD_" + strings.ToUpper(strings.ReplaceAll(s.key, ".", "_"))
	if err := layers.BindEnv(s.key, origin); err != nil {
		return err
	}
	if name := strings.ReplaceAll(s.key, "_", "-"); flags != nil && flags.Changed(name) {
		origin = "--" + name
		if err := layers.BindPFlag(s.key, flags.Lookup(name)); err != nil {
			return err
		}
	}
	if err := s.assign(c, layers.Get(s.key)); err != nil {
		return errdefs.Invalid.Errorf("%s: %w", origin, err)
	}
	return nil
}
