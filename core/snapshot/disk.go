package snapshot

import (
	"context"
	"errors"
	"log/slog"
	"os"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// Disks makes snapshots of a disk alone, which can only be booted cold.
type Disks struct {
	Catalog  *Catalog
	Launcher *vm.Launcher
}

// Save returns, acquired, an unnamed snapshot of the disk of an instance that is stopped or has ended.
func (d Disks) Save(ctx context.Context, instanceID, head string, env []string, synced bool) (*Manifest, error) {
	b, err := d.Catalog.NewBranch(ctx, head, BranchOptions{Env: env, Hold: true})
	if err != nil {
		return nil, err
	}
	defer b.Close(ctx, nil)
	if err := os.WriteFile(b.CaptureOptions().State, nil, 0o600); err != nil {
		return nil, err
	}
	capture, err := d.Launcher.CaptureDisk(ctx, instanceID, b.head.Machine, b.CaptureOptions().Dir)
	if err != nil {
		return nil, err
	}
	capture.Synced = synced
	return b.Commit(ctx, capture)
}

// RecoverFiles returns, acquired, a snapshot to boot in place of an acquired one: its disk, with the files that were only in its
// memory. If that memory cannot be restored, or the guest does not flush, the result's DiskSynced tells how good the disk is.
// It runs a VM for a moment, on the reservation for the VM that will boot the result.
func (d Disks) RecoverFiles(ctx context.Context, reservation *admission.Reservation, m *Manifest, limits cgroup.Limits) (*Manifest, error) {
	recovered, err := d.flushMemory(ctx, reservation, m, limits)
	if ctx.Err() == nil && (errors.Is(err, ErrForeign) || errors.Is(err, errNotRecoverable)) {
		slog.Info("booting a disk without the files in its memory", "snapshot", m.Name(), "cause", err)
		return d.Catalog.AcquireID(m.ID)
	}
	return recovered, err
}

// ToBoot returns, acquired, what to boot as a machine in place of an acquired snapshot: its disk with all its files, at that size.
func (d Disks) ToBoot(ctx context.Context, reservation *admission.Reservation, m *Manifest, machine vm.Machine, limits cgroup.Limits) (disk *Manifest, err error) {
	if m.DiskSynced {
		disk, err = d.Catalog.AcquireID(m.ID)
	} else {
		disk, err = d.RecoverFiles(ctx, reservation, m, limits)
	}
	if err != nil || machine == m.Machine {
		return disk, err
	}
	defer d.Catalog.Release(ctx, disk.Ref())
	return d.Catalog.DiskOf(ctx, disk, machine)
}

var errNotRecoverable = errors.New("its memory gives no files")

// flushMemory leaves the VM's link closed, and keeps it on no record, so a crash leaves it to be swept.
func (d Disks) flushMemory(ctx context.Context, reservation *admission.Reservation, m *Manifest, limits cgroup.Limits) (*Manifest, error) {
	c := d.Catalog
	if state, err := os.Stat(c.statePath(m.ID)); err == nil && state.Size() == 0 { // it is a disk alone
		return nil, errNotRecoverable
	}
	origin, err := c.Origin(ctx, m, false, 1)
	if err != nil {
		return nil, err
	}
	origin.Limits = limits
	inst, err := d.Launcher.Start(ctx, reservation, vm.UseOf(m.Machine, limits), origin)
	// A failure may pass, so it must not cost the only copy of a file. A snapshot with a tag outlasts the boot.
	if err != nil && errdefs.ClassOf(err) == errdefs.Internal && (m.DiskSynced || m.Tag != "" || m.hasOtherKernel()) {
		return nil, errors.Join(errNotRecoverable, err)
	} else if err != nil {
		return nil, err
	}
	defer inst.Discard(ctx, "its files have been flushed")
	if !inst.FreezeAndFlush(ctx) {
		return nil, errNotRecoverable
	}
	if err := inst.Pause(ctx); err != nil {
		return nil, err
	}
	return d.Save(ctx, inst.ID, m.ID, m.Env, true)
}
