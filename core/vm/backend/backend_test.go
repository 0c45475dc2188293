package backend

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/core/plugin/storage"
)

// servePlugin, then a kind and a name, makes the test program a backend that only answers Probe.
const servePlugin = "serve-plugin"

func TestMain(m *testing.M) {
	if len(os.Args) != 4 || os.Args[1] != servePlugin {
		os.Exit(m.Run())
	}
	switch kind, name := os.Args[2], os.Args[3]; kind {
	case "hypervisor":
		hypervisor.Kind.Serve(func(plugin.Env) hypervisor.HypervisorServer { return probedHypervisor{name: name} })
	case "memory":
		memory.Kind.Serve(func(plugin.Env) memory.MemoryServer { return probedMemory{name: name} })
	case "storage":
		storage.Kind.Serve(func(plugin.Env) storage.StorageServer { return probedStorage{} })
	case "network":
		network.Kind.Serve(func(plugin.Env) network.NetworkServer { return probedNetwork{name: name} })
	}
}

type probedHypervisor struct {
	hypervisor.UnimplementedHypervisorServer
	name string
}

func (h probedHypervisor) Probe(context.Context, *hypervisor.ProbeRequest) (*hypervisor.Info, error) {
	if h.name == "native" {
		return nil, errdefs.Unsupported.Errorf("there is no KVM")
	}
	return &hypervisor.Info{
		Isolation: hypervisor.Isolation_ISOLATION_EMULATED, Note: "guests are emulated",
		SourceKinds: []memory.SourceKind{memory.SourceKind_SOURCE_KIND_FILE},
		LinkKinds:   []network.LinkKind{network.LinkKind_LINK_KIND_ISOLATED},
	}, nil
}

type probedMemory struct {
	memory.UnimplementedMemoryServer
	name string
}

func (m probedMemory) Probe(context.Context, *memory.ProbeRequest) (*memory.Info, error) {
	if m.name == "faults" {
		return &memory.Info{SourceKind: memory.SourceKind_SOURCE_KIND_FAULT_HANDLER}, nil
	}
	return &memory.Info{SourceKind: memory.SourceKind_SOURCE_KIND_FILE}, nil
}

type probedStorage struct {
	storage.UnimplementedStorageServer
}

func (probedStorage) Probe(context.Context, *storage.ProbeRequest) (*storage.Info, error) {
	return &storage.Info{}, nil
}

type probedNetwork struct {
	network.UnimplementedNetworkServer
	name string
}

func (n probedNetwork) Probe(context.Context, *network.ProbeRequest) (*network.Info, error) {
	if n.name == "tap" {
		return &network.Info{LinkKind: network.LinkKind_LINK_KIND_TAP}, nil
	}
	return &network.Info{LinkKind: network.LinkKind_LINK_KIND_ISOLATED}, nil
}

func runnableRegistry(t *testing.T) Registry {
	t.Helper()
	// The race detector otherwise holds each plugin's exit back for a second.
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	self, err := os.Executable()
	require.NoError(t, err)
	r := Registry{Config: config.Config{DataDir: t.TempDir(), PluginDir: t.TempDir(), Hypervisor: Auto, Memory: Auto, Storage: Auto, Network: Auto}}
	for kind, names := range map[string][]string{
		"hypervisor": {"native", "emulator"}, "memory": {"file", "faults"}, "storage": {"first", "second"}, "network": {"none", "tap"},
	} {
		for _, name := range names {
			r.Builtins = append(r.Builtins, Builtin{Kind: kind, Name: name, Command: []string{self, servePlugin, kind, name}})
		}
	}
	return r
}

func TestAutoTakesTheFirstThatWorksAndKeepsToThoseInUse(t *testing.T) {
	set, err := runnableRegistry(t).Start(t.Context(), Names{"storage": "second"})
	require.NoError(t, err)
	defer set.Close()
	assert.Equal(t, Names{"hypervisor": "emulator", "memory": "file", "storage": "second", "network": "none"}, set.Names())
	assert.Equal(t, "emulated", set.Isolation())
	require.Len(t, set.Hypervisor.Passed, 1)
	assert.ErrorContains(t, set.Hypervisor.Passed[0], "there is no KVM")
}

func TestABackendWithLiveSandboxesCannotBeChanged(t *testing.T) {
	r := runnableRegistry(t)
	r.Config.Storage = "first"
	_, err := r.Start(t.Context(), Names{"storage": "second"})
	require.ErrorIs(t, err, errdefs.Conflict)
	assert.ErrorContains(t, err, `sandboxes on the storage backend "second"`)
}

func TestWhatCannotWorkIsRefusedWithTheReason(t *testing.T) {
	for reason, configure := range map[string]func(*config.Config){
		`"native" cannot work here: there is no KVM`:                       func(c *config.Config) { c.Hypervisor = "native" },
		`"emulator" cannot work with the memory backend "faults": it does`: func(c *config.Config) { c.Memory = "faults" },
		`"emulator" cannot work with the network backend "tap": it does`:   func(c *config.Config) { c.Network = "tap" },
		"require_kvm is set, and guests are emulated":                      func(c *config.Config) { c.RequireKVM = new(true) },
	} {
		r := runnableRegistry(t)
		configure(&r.Config)
		_, err := r.Start(t.Context(), nil)
		require.ErrorContains(t, err, reason)
		assert.ErrorIs(t, err, errdefs.Unsupported)
		left, err := fsutil.Names(filepath.Join(r.Config.DataDir, "run"))
		require.NoError(t, err)
		assert.Empty(t, left, "the plugins that did start must be closed")
	}
}
