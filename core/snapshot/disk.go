package snapshot

import (
	"context"
	"errors"
	"log/slog"
	"os"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// SaveDisk makes an unnamed snapshot of an instance's disk alone, which can only be booted cold. It is returned held.
func (c *Catalog) SaveDisk(ctx context.Context, runner *vm.Runner, instanceID, head string, env []string, synced bool) (*Manifest, error) {
	b, err := c.begin(ctx, head, BranchOptions{Env: env, Hold: true}, func(b *Branch) (*vm.Capture, error) {
		if err := os.WriteFile(b.draft.path(stateFile), nil, 0o600); err != nil {
			return nil, err
		}
		return runner.CaptureDisk(ctx, instanceID, b.head.Machine, b.draft.layerDir())
	})
	if err != nil {
		return nil, err
	}
	defer b.Close(ctx, nil)
	b.capture.Synced = synced
	return b.Commit(ctx)
}

// RecoverFiles returns, held, a snapshot to boot in place of a held one: its disk, with the files that were only in its
// memory. If that memory cannot be restored, or the guest does not flush, the result's DiskSynced tells how good the disk is.
// It runs a VM for a moment, so the caller must have room for one.
func (c *Catalog) RecoverFiles(ctx context.Context, runner *vm.Runner, m *Manifest, limits cgroup.Limits) (*Manifest, error) {
	recovered, err := c.flushMemory(ctx, runner, m, limits)
	if ctx.Err() == nil && (errors.Is(err, ErrForeign) || errors.Is(err, errNotRecoverable)) {
		slog.Info("booting a disk without the files in its memory", "snapshot", m.Name(), "cause", err)
		return c.AcquireID(m.ID)
	}
	return recovered, err
}

var errNotRecoverable = errors.New("its memory gives no files")

// flushMemory leaves the VM's link closed, and keeps it on no record, so a crash leaves it to be swept.
func (c *Catalog) flushMemory(ctx context.Context, runner *vm.Runner, m *Manifest, limits cgroup.Limits) (*Manifest, error) {
	if state, err := os.Stat(c.statePath(m.ID)); err == nil && state.Size() == 0 { // it is a disk alone
		return nil, errNotRecoverable
	}
	origin, err := c.Origin(ctx, m, false)
	if err != nil {
		return nil, err
	}
	origin.Limits = limits
	inst, err := runner.Start(ctx, origin)
	// A failure may pass, so it must not cost the only copy of a file. A snapshot with a tag outlasts the boot.
	if err != nil && errdefs.ClassOf(err) == errdefs.Internal && (m.DiskSynced || m.Tag != "" || m.hasOtherKernel()) {
		return nil, errors.Join(errNotRecoverable, err)
	} else if err != nil {
		return nil, err
	}
	defer func() {
		if err := inst.Destroy(ctx, errors.New("its files have been flushed")); err != nil {
			slog.Error("removing the VM that flushed a snapshot's files", "error", err)
		}
	}()
	if !inst.FreezeAndFlush(ctx) {
		return nil, errNotRecoverable
	}
	if err := inst.Pause(ctx); err != nil {
		return nil, err
	}
	return c.SaveDisk(ctx, runner, inst.ID, m.ID, m.Env, true)
}
