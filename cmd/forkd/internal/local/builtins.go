// Package local is forkd on this host: its built-in backends, its daemon, and its set-up.
package local

import (
	"context"
	"os"
	"time"

	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/vm/backend"
	"github.com/forkd/forkd/plugins/hypervisor/bare"
	"github.com/forkd/forkd/plugins/hypervisor/firecracker"
	"github.com/forkd/forkd/plugins/hypervisor/qemu"
	"github.com/forkd/forkd/plugins/memory/mmap"
	"github.com/forkd/forkd/plugins/memory/uffd"
	"github.com/forkd/forkd/plugins/network/netns"
	"github.com/forkd/forkd/plugins/network/none"
	"github.com/forkd/forkd/plugins/network/user"
	"github.com/forkd/forkd/plugins/storage/files"
	"github.com/forkd/forkd/plugins/storage/layers"
)

type builtin struct {
	kind, name string
	serve      func()
}

// builtins are in the order in which "auto" prefers them.
var builtins = []builtin{
	{hypervisor.Kind.Name, "firecracker", func() { firecracker.LimitDescriptors(); hypervisor.Kind.Serve(firecracker.New) }},
	{hypervisor.Kind.Name, "qemu", func() { hypervisor.Kind.Serve(qemu.New) }},
	{memory.Kind.Name, "mmap", func() { memory.Kind.Serve(mmap.New) }},
	{memory.Kind.Name, "uffd", func() { memory.Kind.ServeDetached(uffd.New) }},
	{storage.Kind.Name, "layers", func() { storage.Kind.ServeDetached(layers.New) }},
	{storage.Kind.Name, "files", func() { storage.Kind.Serve(files.New) }},
	{network.Kind.Name, "netns", func() { network.Kind.ServeDetached(netns.New) }},
	{network.Kind.Name, "user", func() { network.Kind.ServeDetached(user.New) }},
	{network.Kind.Name, "none", func() { network.Kind.Serve(none.New) }},
}

// ServePlugin runs this process as a built-in backend.
func ServePlugin(kind, name string) error {
	for _, b := range builtins {
		if b.kind == kind && b.name == name {
			b.serve()
			return nil
		}
	}
	return errdefs.Invalid.Errorf("there is no built-in %s backend %q", kind, name)
}

func builtinSettings(cfg config.Config) map[string]map[string]string {
	return map[string]map[string]string{
		"firecracker": {"path": cfg.Firecracker, "fallback": image.InstalledFirecracker(cfg.DataDir)},
		"qemu":        {"path": cfg.QEMU},
		"netns":       {"dns": cfg.DNS},
		"user":        {"dns": cfg.DNS},
	}
}

// BareVMM returns the way to run a built-in hypervisor's VMM with nothing around it.
func BareVMM(cfg config.Config, name string) (bare.Restore, error) {
	switch settings := builtinSettings(cfg)[name]; name {
	case "firecracker":
		return firecracker.Bare(settings)
	case "qemu":
		return qemu.Bare(settings)
	}
	return nil, errdefs.Unsupported.Errorf("the hypervisor %s is not built in, so nothing is known of its bare VMM", name)
}

// FirecrackerStartCPU is firecracker.StartCPU for the configured program.
func FirecrackerStartCPU(ctx context.Context, cfg config.Config, dir string) (time.Duration, error) {
	return firecracker.StartCPU(ctx, builtinSettings(cfg)["firecracker"], dir)
}

// newRegistry also checks that the configured backends exist.
func newRegistry(cfg config.Config) (backend.Registry, error) {
	self, err := os.Executable()
	if err != nil {
		return backend.Registry{}, err
	}
	registry, settings := backend.Registry{Config: cfg}, builtinSettings(cfg)
	for _, b := range builtins {
		registry.Builtins = append(registry.Builtins,
			backend.Builtin{Kind: b.kind, Name: b.name, Command: []string{self, "plugin", b.kind, b.name}, Settings: settings[b.name]})
	}
	return registry, registry.Check()
}
