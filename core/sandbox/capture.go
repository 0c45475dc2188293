package sandbox

import (
	"cmp"
	"context"
	"log/slog"

	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
)

// Present returns a held snapshot of the sandbox as it is now, which need not be durable. With flushed, the guest first writes out its files.
func (op *Operation) Present(ctx context.Context, flushed bool) (*snapshot.Manifest, error) {
	if op.Record().State == Paused {
		return op.head(ctx)
	}
	c, err := op.capture(ctx, snapshot.BranchOptions{Flushed: flushed && op.flush(ctx)})
	if err != nil {
		return nil, err
	}
	ctx = context.WithoutCancel(ctx)
	defer c.close(ctx, nil)
	return op.advance(ctx, c)
}

// head returns a paused sandbox's snapshot, held.
func (op *Operation) head(ctx context.Context) (*snapshot.Manifest, error) {
	if err := op.m.Fetch(ctx, op.Sandbox); err != nil {
		return nil, err
	}
	return op.m.Snapshots.AcquireID(op.Record().Head.Snapshot)
}

// flush has a running guest write out its files, and reports whether it did.
func (op *Operation) flush(ctx context.Context) bool {
	_, inst := op.current()
	return inst != nil && inst.Flush(ctx)
}

// capture is a VM's memory, devices and disk, on their way into the catalog. Close it.
type capture struct {
	branch   *snapshot.Branch
	captured *vm.Capture
	freeSlot func()
}

// close discards a branch that was not committed. If failure is not nil, its tag stays listed with that.
func (c capture) close(ctx context.Context, failure error) {
	c.branch.Close(ctx, failure)
	c.freeSlot()
}

func (op *Operation) capture(ctx context.Context, options snapshot.BranchOptions) (capture, error) {
	record, inst := op.current()
	if inst == nil {
		return capture{}, failedError(record)
	} else if err := cmp.Or(context.Cause(op.life), context.Cause(ctx)); err != nil { // or a flush that was cut short would pass for the guest's fault
		return capture{}, err
	}
	resumeVolumes, err := op.m.Volumes.Drain(ctx, op.ID)
	if err != nil {
		return capture{}, err
	}
	defer resumeVolumes()
	return op.m.capture(ctx, record, inst, options)
}

func (m *Manager) capture(ctx context.Context, record Record, inst *vm.Instance, options snapshot.BranchOptions) (c capture, err error) {
	if c.freeSlot, err = m.capturing.Acquire(ctx, record.Tenant); err != nil {
		return c, err
	}
	options.BranchedFrom, options.Env, options.Platform = record.ID, record.plainEnv(), record.Platform
	if c.branch, err = m.Snapshots.NewBranch(tenant.As(ctx, record.Tenant), record.Head.Snapshot, options); err != nil {
		c.freeSlot()
	} else if c.captured, err = inst.Capture(ctx, c.branch.CaptureOptions()); err != nil {
		c.close(ctx, nil)
	}
	return c, err
}

// advance commits a capture, makes it the sandbox's head, and returns it held.
func (op *Operation) advance(ctx context.Context, c capture) (*snapshot.Manifest, error) {
	manifest, err := c.branch.Commit(ctx, c.captured)
	if err != nil {
		return nil, err
	}
	_, inst := op.current()
	old, err := op.commit(inst, func(record *Record) { record.Head, record.Branches = manifest.Ref(), record.Branches+1 })
	if err == nil {
		// Until this has succeeded, the disk reads from the old head.
		if err = c.captured.Committed(ctx, manifest.Layers); err == nil {
			op.m.Snapshots.Release(ctx, old.Refs()...)
		} else {
			op.pinned = append(op.pinned, old.Refs()...)
		}
	}
	if err != nil && op.life.Err() == nil { // the snapshot is whole, and the next capture makes up for this
		slog.Warn("moving a sandbox on to its branch", "sandbox", op.ID, "error", err)
	}
	return manifest, nil
}

// Capturing returns how many captures are being written, and how many may be at once.
func (m *Manager) Capturing() (inFlight, limit int) { return m.capturing.Load() }
