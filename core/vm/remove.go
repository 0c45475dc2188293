package vm

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/core/plugin/storage"
)

// Halt ends an instance's VMM and frees all but its disk, even if ctx has ended.
func (r *Runner) Halt(ctx context.Context, id string) error {
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	if _, err := r.backends.Hypervisor.Client.Stop(ctx, &hypervisor.Instance{Id: id}); err != nil {
		return err
	}
	r.Jails.release(id)
	_, memoryErr := r.backends.Memory.Client.Release(ctx, &memory.Instance{Id: id})
	_, linkErr := r.backends.Network.Client.Release(ctx, &network.Instance{Id: id})
	return errors.Join(memoryErr, linkErr, r.groupOf(id).Remove())
}

// Remove is Halt, and deletes the disk too. It is safe to repeat.
func (r *Runner) Remove(ctx context.Context, id string) error {
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	if err := r.Halt(ctx, id); err != nil {
		return err
	}
	if _, err := r.backends.Storage.Client.ReleaseDisk(ctx, &storage.Instance{Id: id}); err != nil {
		return err
	}
	return os.RemoveAll(filepath.Join(r.dir, id))
}

// Wanted is an instance that is on record.
type Wanted struct {
	// Restored is false for one that was booted, and so has no memory source.
	Restored bool
}

// Recover attaches to the wanted instances that still run, and removes those that nobody wants. Call Revive on each.
func (r *Runner) Recover(ctx context.Context, wanted map[string]Wanted) (map[string]*Instance, error) {
	dirs, dirsErr := plugin.IDsIn(r.dir)
	vms, vmsErr := r.backends.Hypervisor.Client.List(ctx, &hypervisor.ListRequest{})
	sources, sourcesErr := r.backends.Memory.Client.List(ctx, &memory.ListRequest{})
	stored, storedErr := r.backends.Storage.Client.List(ctx, &storage.ListRequest{})
	links, linksErr := r.backends.Network.Client.List(ctx, &network.ListRequest{})
	if err := errors.Join(dirsErr, vmsErr, sourcesErr, storedErr, linksErr); err != nil {
		return nil, err
	}
	held := slices.Concat(dirs, sources.GetIds(), stored.GetDisks(), links.GetIds())
	for _, vm := range vms.GetVms() {
		held = append(held, vm.GetId())
	}
	for _, id := range slices.Compact(slices.Sorted(slices.Values(held))) {
		if _, ok := wanted[id]; !ok {
			if err := r.Remove(ctx, id); err != nil {
				return nil, err
			}
		}
	}
	running := map[string]*Instance{}
	for _, vm := range vms.GetVms() {
		if known, ok := wanted[vm.GetId()]; ok && vm.GetRunning() {
			inst := r.attach(vm, known.Restored)
			running[inst.ID] = inst
			r.Jails.adopt(inst.ID, inst.Pid)
			inst.FoundPaused = vm.GetPaused()
		}
	}
	return running, nil
}

// reviveTimeout keeps a VMM that hangs from holding up the daemon's start.
const reviveTimeout = 30 * time.Second

// Revive runs a guest that was adopted. It does not go by FoundPaused, which not every backend can tell.
func (inst *Instance) Revive(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, reviveTimeout)
	defer cancel()
	defer inst.releaseCalls()
	if _, err := inst.run(ctx); err != nil {
		slog.Warn("resuming an adopted VM", "instance", inst.ID, "error", err)
	} else if inst.FoundPaused {
		go func() { _ = inst.Guest.SetClock(inst.ended) }()
	}
}
