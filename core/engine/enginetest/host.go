// Package enginetest is a host for an engine, with fakes of the four backends and guests from package guesttest.
// It needs no root, VMM, kernel or network, and works inside a synctest bubble. A build runs the real mkfs.ext4.
//
//	host := enginetest.NewHost(t)
//	e, err := engine.Open(ctx, host.Options())
//
// VMs belong to the host, so they outlive an engine and the next one adopts them. Their memory and disks go through
// real layers. A call that breaks a backend's contract fails the test. For a whole daemon, see package daemontest.
package enginetest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/pipetest"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/guesttest"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/vm/backend"
)

// Host is a data directory and the VMs that run on it. Change its fields only while no engine is open.
type Host struct {
	// Config has the defaults, but for admission, which takes no notice of the real host's free memory.
	Config config.Config
	// Hypervisor is what the fake says of itself. Another StateFormat stands for an upgrade of the VMM.
	Hypervisor *hypervisor.Info
	// DiskLow stands for a file system that is nearly full.
	DiskLow atomic.Bool
	guesttest.World
	Faults

	t testing.TB

	// mu is held through each call of a backend, but for Wait.
	mu      sync.Mutex
	changed sync.Cond
	vms     map[string]*VM
	sources map[string]*source
	disks   map[string]*disk
	links   map[string]*link
	lastPid int32
}

// NewHost returns a host with a kernel and an image but no snapshot. Its VMs end with the test.
func NewHost(t testing.TB) *Host {
	t.Helper()
	cfg, err := config.Load(os.DevNull, nil)
	require.NoError(t, err)
	// In memory, since most of a test's time would otherwise go to fsync.
	cfg.DataDir, err = os.MkdirTemp("/dev/shm", "forkd-test-")
	require.NoError(t, err)
	cfg.PluginDir, cfg.Limits.ChildReserveBytes = filepath.Join(cfg.DataDir, "plugins"), 0
	cfg.PoolSize, cfg.SpareVMMs = 0, 0 // most tests count VMs
	h := &Host{
		Config: cfg, t: t, lastPid: maxRealPid,
		Hypervisor: &hypervisor.Info{
			Version: "1", StateFormat: "fake-1", Cpu: "fake", Isolation: hypervisor.Isolation_ISOLATION_KVM, Confines: true, DiskRates: true, NetworkRates: true,
			SourceKinds: []memory.SourceKind{sourceKind}, LinkKinds: []network.LinkKind{linkKind},
		},
		vms: map[string]*VM{}, sources: map[string]*source{}, disks: map[string]*disk{}, links: map[string]*link{},
	}
	h.changed.L, h.Commands = &h.mu, map[string]guesttest.Command{}
	t.Cleanup(func() {
		h.ClearFaults()
		h.PowerOff()
		assert.NoError(t, os.RemoveAll(cfg.DataDir))
	})
	require.NoError(t, h.installImages())
	return h
}

func (h *Host) path(names ...string) string {
	return filepath.Join(h.Config.DataDir, filepath.Join(names...))
}

// Options are for one engine.Open.
func (h *Host) Options() engine.Options {
	return engine.Options{Registry: backend.Registry{Config: h.Config}, Backends: h.Backends(), Agent: h.path(agentFile), IsDiskLow: h.DiskLow.Load}
}

// Backends returns clients of the fakes. Their calls pass through the host's faults.
func (h *Host) Backends() *backend.Set {
	const name = "fake"
	set := &backend.Set{DialGuest: h.dialGuest}
	set.Hypervisor.Name, set.Memory.Name, set.Storage.Name, set.Network.Name = name, name, name, name
	set.Hypervisor.Client, set.Hypervisor.Info = connect(h, hypervisor.Kind, hypervisor.HypervisorServer(fakeHypervisor{Host: h})), h.Hypervisor
	set.Memory.Client, set.Memory.Info = connect(h, memory.Kind, memory.MemoryServer(fakeMemory{Host: h})), &memory.Info{SourceKind: sourceKind}
	set.Storage.Client, set.Storage.Info = connect(h, storage.Kind, storage.StorageServer(fakeStorage{Host: h})), &storage.Info{SharesBlocks: true, ServesJails: true}
	set.Network.Client, set.Network.Info = connect(h, network.Kind, network.NetworkServer(fakeNetwork{Host: h})), &network.Info{LinkKind: linkKind}
	return set
}

func (h *Host) dialGuest(described *hypervisor.VM) guest.Dialer {
	return func(context.Context) (net.Conn, error) {
		vm := h.VM(int(described.GetPid()))
		if vm == nil || !vm.Alive() {
			return nil, errors.New("the VMM has ended")
		}
		ours, theirs := pipetest.Pipe()
		go vm.Serve(theirs)
		return ours, nil
	}
}

// await needs mu.
func (h *Host) await(ctx context.Context, ready func() bool) error {
	defer context.AfterFunc(ctx, func() { h.change(func() {}) })()
	for !ready() && ctx.Err() == nil {
		h.changed.Wait()
	}
	return ctx.Err()
}

func (h *Host) change(edit func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	edit()
	h.changed.Broadcast()
}

// breach fails the test, since core must never make such a call.
func (h *Host) breach(format string, args ...any) error {
	err := fmt.Errorf(format, args...)
	h.t.Errorf("a backend's contract was broken: %v", err)
	return err
}

// VM finds a VMM by the pid that the API shows. It is nil after Stop.
func (h *Host) VM(pid int) *VM {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, vm := range h.vms {
		if vm.Pid == pid {
			return vm
		}
	}
	return nil
}

// VMs returns those that are alive, the oldest first.
func (h *Host) VMs() []*VM {
	h.mu.Lock()
	defer h.mu.Unlock()
	vms := slices.DeleteFunc(slices.Collect(maps.Values(h.vms)), func(vm *VM) bool { return !vm.alive() })
	slices.SortFunc(vms, func(a, b *VM) int { return a.Pid - b.Pid })
	return vms
}

// PowerOff ends every VMM and forgets all but the disks and layers, as a reboot of the host does.
func (h *Host) PowerOff() {
	h.change(func() {
		for _, vm := range h.vms {
			vm.end("the host was powered off")
		}
		clear(h.vms)
		clear(h.sources)
		clear(h.links)
	})
}

// Holdings count what the backends have. VMMs include those that are empty or dead and were not stopped.
type Holdings struct{ VMMs, Sources, Disks, Links, Directories, Layers int }

// Holdings is zero on a host that has nothing left.
func (h *Host) Holdings() Holdings {
	h.mu.Lock()
	defer h.mu.Unlock()
	directories, directoriesErr := plugin.IDsIn(h.path("instances"))
	layers, layersErr := plugin.IDsIn(h.path(layersDir))
	assert.NoError(h.t, errors.Join(directoriesErr, layersErr))
	return Holdings{len(h.vms), len(h.sources), len(h.disks), len(h.links), len(directories), len(layers)}
}
