package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/recipe"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
	"github.com/forkd/forkd/core/volume"
)

// transition is why a sandbox gets a new VM.
type transition int

const (
	spawning transition = iota
	waking
	rollingBack
	restarting
)

// recipeLimit bounds a recipe in a sandbox, whose files may have been changed so that it never ends.
const recipeLimit = 10 * time.Minute

func (m *Manager) batchOf(like Record, manifest *snapshot.Manifest, cold bool, warm int, reservations ...*admission.Reservation) vm.Batch {
	uncounted := len(reservations) - warm
	return vm.Batch{
		Reservations: reservations, Use: like.Use(), Limits: like.Limits, Rates: like.Rates,
		Origin: func(ctx context.Context) (vm.Origin, error) {
			defer func() { uncounted = 0 }()
			return m.Snapshots.Origin(ctx, manifest, cold, uncounted)
		},
	}
}

// ready makes a VM that has just started the record's own machine. Only then does it call bind, which lets the guest out.
func (m *Manager) ready(ctx context.Context, inst *vm.Instance, record Record, manifest *snapshot.Manifest, how transition, booted bool, bind func() error) (warning string, err error) {
	record.setEnv(guest.MergeEnv(manifest.Env, record.OwnEnv))
	record.Services = manifest.Recipe.Services()
	identity := guest.Identity{
		Hostname: record.ID, Reseed: record.Reseed && how != waking, Woken: how == waking, HasVolumes: len(record.Volumes) > 0, Attended: record.Family.Limit > 0,
	}
	err = inst.Renew(ctx, identity)
	if err == nil {
		err = m.networks.trust(ctx, inst, record, how == spawning)
	}
	if err == nil {
		err = bind()
	}
	if err == nil && booted { // before the mounts, as in the build
		warning, err = finishBoot(ctx, inst, manifest, identity)
	}
	if err == nil && booted { // its containers run only now
		m.networks.trustInServices(ctx, inst, record)
	}
	if err == nil {
		err = volume.MountIn(ctx, inst.Guest, record.Volumes, how == waking)
	}
	return warning, err
}

// point puts into the record all that follows from its new VM.
func (m *Manager) point(record *Record, inst *vm.Instance, manifest *snapshot.Manifest, booted bool) {
	record.setEnv(guest.MergeEnv(manifest.Env, record.OwnEnv))
	record.State, record.Reason, record.Instance, record.AbandonedAt = Running, "", inst.ID, time.Time{}
	record.Head, record.Mapped = manifest.Ref(), nil
	record.Dir, record.User, record.Services = manifest.Dir, manifest.User, manifest.Recipe.Services()
	record.VCPUs, record.MemoryMiB, record.DiskMiB = manifest.Machine.VCPUs, manifest.Machine.MemoryMiB, manifest.Machine.DiskMiB
	if !booted {
		record.Mapped = manifest.Layers
	}
	record.Hypervisor, record.Isolation, record.Platform = m.Backends.Hypervisor.Name, m.Backends.Isolation(), m.Snapshots.Platform()
}

// WarmVM is its own machine already, with its link closed. It is on no record, so a crash leaves it to be swept.
type WarmVM struct {
	// ID is that of the sandbox that it will be.
	ID string
	// Snapshot is held.
	Snapshot *snapshot.Manifest
	Instance *vm.Instance
}

// checkOut is ready and point for a warm VM. Its requests to the guest travel together.
func (m *Manager) checkOut(ctx context.Context, warm WarmVM, record *Record) error {
	record.ID, record.Pooled = warm.ID, true
	m.point(record, warm.Instance, warm.Snapshot, false)
	taken, inst := *record, warm.Instance
	if err := inst.Resume(ctx); err != nil { // it may have waited stopped
		return err
	}
	var steps errgroup.Group
	steps.Go(func() error {
		return inst.Renew(ctx, guest.Identity{Woken: true, HasVolumes: len(taken.Volumes) > 0, Attended: taken.Family.Limit > 0})
	})
	steps.Go(func() error { return volume.MountIn(ctx, inst.Guest, taken.Volumes, false) })
	err := m.networks.trust(ctx, inst, taken, true)
	if err == nil {
		err = m.networks.bind(ctx, inst, taken)
	}
	return errors.Join(err, steps.Wait())
}

// finishBoot runs the snapshot's recipe in a guest that has booted, and returns what its user must be told.
// A recipe that fails is no reason to keep users from their files.
func finishBoot(ctx context.Context, inst *vm.Instance, manifest *snapshot.Manifest, identity guest.Identity) (warning string, err error) {
	var warnings []string
	if !manifest.DiskSynced {
		warnings = append(warnings, "it was booted from a disk that may be behind: the guest had not flushed its latest writes")
	}
	if !manifest.Recipe.Complete {
		warnings = append(warnings, snapshot.RecipeUnknown)
	}
	if !manifest.Recipe.IsEmpty() {
		limited, cancel := context.WithTimeoutCause(ctx, recipeLimit, fmt.Errorf("that took more than %s", recipeLimit))
		defer cancel()
		if err := (recipe.Runner{Guest: inst.Guest}).Run(limited, manifest.Recipe); err != nil {
			warnings = append(warnings, fmt.Sprintf("its template was not started again: %v", err))
		}
		err = inst.Renew(ctx, identity) // as in a child of the template, whose warm may have set a seed
	}
	return strings.Join(warnings, "; "), cmp.Or(context.Cause(ctx), err)
}

// holdVolumes gives the children's record the mounts that were asked for, or leaves it the source's.
// Call release when they are up, or have failed.
func (m *Manager) holdVolumes(ctx context.Context, child *Record, asked []volume.Mount) (release func(), err error) {
	if asked != nil {
		if child.Volumes, err = m.Volumes.Resolve(ctx, child.Tenant, asked); err != nil {
			return nil, err
		}
	}
	return m.Volumes.Hold(child.Volumes)
}

// followVolumes serves the instance that is on record, and no other.
func (m *Manager) followVolumes(record Record, inst *vm.Instance) {
	if len(record.Volumes) > 0 {
		now := volume.Sandbox{ID: record.ID, Epoch: record.Epoch, Mounts: record.Volumes, Failed: record.State == Failed}
		if inst != nil {
			now.Guest = inst.Guest
		}
		m.Volumes.Follow(now)
	}
}
