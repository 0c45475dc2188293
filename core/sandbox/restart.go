package sandbox

import (
	"context"
	"errors"

	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/vm"
)

// Restart boots a sandbox from its own disk, whatever its state.
func (m *Manager) Restart(ctx context.Context, id string) (Status, error) {
	return m.Operate(ctx, id, func(ctx context.Context, op *Operation) error { return op.restart(ctx) })
}

func (m *Manager) disks() snapshot.Disks {
	return snapshot.Disks{Catalog: m.Snapshots, Launcher: m.Launcher}
}

func (op *Operation) restart(ctx context.Context) (err error) {
	op.setLeaving(true)
	record, inst := op.current()
	var synced bool
	if inst != nil {
		// Stopped, so that it acknowledges no write that the new guest would lack.
		if synced, err = inst.PauseFlushed(ctx, inst.Flush(ctx)); err != nil {
			return err
		}
		defer func() {
			if err != nil {
				err = errors.Join(err, inst.Resume(ctx))
			}
		}()
	}
	var disk *snapshot.Manifest
	if record.State != Paused {
		disk, err = op.m.disks().Save(op.AsOwner(ctx), record.Instance, record.Head.Snapshot, record.plainEnv(), synced)
	}
	// A power cut takes a disk to which nothing was flushed.
	if record.State == Paused || (record.State == Failed && errors.Is(err, vm.ErrNoDisk)) {
		disk, err = op.diskOfHead(ctx)
	}
	if err != nil {
		return err
	}
	defer op.m.Snapshots.Release(ctx, disk.Ref())
	if record.State == Failed { // whatever it boots from, its latest writes are lost
		disk = new(*disk)
		disk.DiskSynced = false
	}
	return op.replace(ctx, disk, restarting)
}

// diskOfHead returns it held. Even after a flush, the memory has what programs wrote in the last moment.
func (op *Operation) diskOfHead(ctx context.Context) (*snapshot.Manifest, error) {
	head, err := op.head(ctx)
	if err != nil {
		return nil, err
	}
	defer op.m.Snapshots.Release(ctx, head.Ref())
	record := op.Record()
	if err := op.reserve(ctx, record); err != nil {
		return nil, err
	}
	return op.m.disks().RecoverFiles(op.AsOwner(ctx), op.reservation, head, record.Limits)
}
