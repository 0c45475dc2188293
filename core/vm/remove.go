package vm

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/vm/admission"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// Halt ends an instance's VMM and frees all but its disk, even if ctx has ended. After an error it is retried.
func (l *Launcher) Halt(ctx context.Context, id string) error {
	return l.Reconciler.Do(ctx, "stopping VM "+id, func(ctx context.Context) error {
		if err := l.halt(ctx, id); err != nil {
			return err
		}
		return l.homes.removeGroup(id)
	})
}

func (l *Launcher) halt(ctx context.Context, id string) error {
	ctx, cancel := uninterrupted(ctx)
	defer cancel()
	var err error
	if l.stopping.pass(func() { _, err = l.backends.Hypervisor.Client.Stop(ctx, &hypervisor.Instance{Id: id}) }); err != nil {
		l.countLingering(id)
		return err
	}
	l.uncount(id)
	l.Jails.release(id)
	_, memoryErr := l.backends.Memory.Client.Release(ctx, &memory.Instance{Id: id})
	_, linkErr := l.backends.Network.Client.Release(ctx, &network.Instance{Id: id})
	return errors.Join(memoryErr, linkErr)
}

// Remove is Halt, and deletes the disk too. Once that has succeeded, it calls then, which may be nil.
func (l *Launcher) Remove(ctx context.Context, id string, then func()) error {
	return l.Reconciler.Do(ctx, "removing VM "+id, func(ctx context.Context) error {
		ctx, cancel := uninterrupted(ctx)
		defer cancel()
		err := l.halt(ctx, id)
		if err == nil {
			_, err = l.backends.Storage.Client.ReleaseDisk(ctx, &storage.Instance{Id: id})
		}
		if err == nil {
			err = l.homes.remove(id)
		}
		if err == nil && then != nil {
			then()
		}
		return err
	})
}

// Wanted is an instance that is on record.
type Wanted struct {
	// Restored is false for one that was booted, and so has no memory source.
	Restored bool
	Owner    string
	Use      admission.Use
	Limits   cgroup.Limits
}

// Recover attaches to the wanted instances that still run, and removes those that nobody wants. Call Revive on each.
func (l *Launcher) Recover(ctx context.Context, wanted map[string]Wanted) (map[string]*Instance, error) {
	dirs, dirsErr := plugin.IDsIn(l.homes.dir)
	vms, vmsErr := l.backends.Hypervisor.Client.List(ctx, &hypervisor.ListRequest{})
	sources, sourcesErr := l.backends.Memory.Client.List(ctx, &memory.ListRequest{})
	stored, storedErr := l.backends.Storage.Client.List(ctx, &storage.ListRequest{})
	links, linksErr := l.backends.Network.Client.List(ctx, &network.ListRequest{})
	if err := errors.Join(dirsErr, l.homes.spares.Sweep(), vmsErr, sourcesErr, storedErr, linksErr); err != nil {
		return nil, err
	}
	held := slices.Concat(dirs, sources.GetIds(), stored.GetDisks(), links.GetIds())
	for _, vm := range vms.GetVms() {
		held = append(held, vm.GetId())
	}
	for _, id := range slices.Compact(slices.Sorted(slices.Values(held))) {
		if _, ok := wanted[id]; !ok {
			if err := l.Remove(ctx, id, nil); err != nil {
				return nil, err
			}
		}
	}
	running := map[string]*Instance{}
	for id, known := range wanted { // so that a VMM that has ended meanwhile can be blamed on its limit
		l.accounts[id] = account{claim: claim{limits: known.Limits}}
	}
	for _, vm := range vms.GetVms() {
		if known, ok := wanted[vm.GetId()]; ok && vm.GetRunning() {
			reservation := l.Controller.Adopt(known.Owner, known.Use)
			l.count(vm.GetId(), claim{reservation, known.Use, known.Limits})
			reservation.Release()
			inst := l.attach(vm, known.Restored)
			l.countUp(inst)
			running[inst.ID] = inst
			l.Jails.adopt(inst.ID, inst.Pid)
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
	if _, err := inst.run(ctx); err != nil && inst.FoundPaused {
		inst.giveUp(err)
	} else if err != nil {
		slog.Warn("resuming an adopted VM", "instance", inst.ID, "error", err)
	} else if inst.FoundPaused {
		go func() { _ = inst.Guest.SetClock(inst.ended) }()
	}
}
