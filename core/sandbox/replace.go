package sandbox

import (
	"context"
	"errors"
	"reflect"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
)

// Rollback gives a sandbox a snapshot's memory and disk. Its id and settings stay.
func (m *Manager) Rollback(ctx context.Context, id, tag string) (Status, error) {
	return m.Operate(ctx, id, func(ctx context.Context, op *Operation) error { return op.Rollback(ctx, tag) })
}

// Rollback is Replace for a tag.
func (op *Operation) Rollback(ctx context.Context, tag string) error {
	m := op.m
	tagged, err := m.Snapshots.Acquire(op.AsOwner(ctx), tag)
	if err != nil {
		return err
	}
	defer m.Snapshots.Release(ctx, tagged.Ref())
	manifest, err := m.Restorable(ctx, tagged, snapshot.Size{}, 0)
	if err != nil {
		return err
	}
	defer m.Snapshots.Release(ctx, manifest.Ref())
	if err := op.Replace(ctx, manifest); err != nil {
		return err
	}
	for _, h := range m.hooks {
		if h.RolledBack != nil {
			h.RolledBack(ctx, op.Sandbox, tag)
		}
	}
	return nil
}

// Replace gives the sandbox the memory and disk of a held snapshot. On failure the sandbox is as it was.
func (op *Operation) Replace(ctx context.Context, manifest *snapshot.Manifest) error {
	return op.replace(ctx, manifest, rollingBack)
}

// replace starts a new VM, and switches to it in one transaction.
func (op *Operation) replace(ctx context.Context, manifest *snapshot.Manifest, how transition) error {
	m, booted := op.m, how == restarting
	// In this order, so that a sandbox that cannot be fetched is not claimed.
	if err := op.m.Fetch(ctx, op.Sandbox); err != nil {
		return err
	} else if err := op.LockRecord(ctx, func(e *Editor) error { return e.m.Claim(ctx, e) }); err != nil {
		return err
	}
	next, oldInstance := op.current()
	next.VCPUs, next.MemoryMiB = manifest.Machine.VCPUs, manifest.Machine.MemoryMiB
	if err := op.reserve(ctx, next); err != nil {
		return err
	}
	op.setLeaving(true)
	defer op.forgetIncoming()
	var warning string
	batch := m.batchOf(next, manifest, booted, 0, op.reservation)
	batch.Ready = func(ctx context.Context, _ int, inst *vm.Instance) (err error) {
		warning, err = m.ready(ctx, inst, next, manifest, how, booted, func() error { return op.bindIncoming(ctx, inst) })
		return err
	}
	instances, err := m.Launcher.Launch(ctx, batch)
	if err != nil {
		return err
	}
	inst, denials := instances[0], m.lastDenials(ctx, next)
	old, err := op.commit(inst, func(record *Record) {
		if record.State != Running {
			record.restartClock()
		}
		if how != waking {
			record.Epoch++
		}
		if how == rollingBack || (booted && !manifest.DiskSynced) {
			record.Rollbacks++
		}
		m.point(record, inst, manifest, booted)
		record.Warning, record.PastDenials = warning, denials
	})
	if err != nil {
		return errors.Join(err, inst.Destroy(ctx, err))
	}
	if how == waking && op.parked != nil {
		op.parked.Unpark(inst.Guest)
		op.parked = nil
	}
	op.endCalls(oldInstance, errdefs.RolledBack.Errorf("sandbox %s was rolled back or restarted while the call ran", op.ID))
	_ = op.retire(ctx, old)                            // the switch has succeeded
	if !reflect.DeepEqual(old.Secrets, next.Secrets) { // they were changed while the VM started
		_ = m.networks.trust(ctx, inst, op.Record(), false)
	}
	return nil
}

// reserve makes the operation's reservation fit a VM like next. A running sandbox shares its own, so it needs no spare quota.
func (op *Operation) reserve(ctx context.Context, next Record) error {
	if _, inst := op.current(); op.reservation == nil && inst != nil {
		op.reservation = inst.Reservation()
		op.reservation.Retain()
	}
	if op.reservation != nil {
		return op.m.Launcher.Grow(ctx, op.reservation, next.Use())
	}
	granted, err := op.m.Launcher.Admit(ctx, admission.Request{Owner: next.Tenant, Count: 1, Each: next.Use()})
	if err == nil {
		op.reservation = granted[0]
	}
	return err
}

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
