package migration

import (
	"cmp"
	"context"
	"errors"
	"reflect"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot/objstore"
)

var errMoved = errors.New("has moved to another node: try again")

func moved(id string) error { return errdefs.Unavailable.Errorf("sandbox %s %w", id, errMoved) }

// isPinned reports whether a sandbox needs something that only its node has.
func isPinned(r sandbox.Record) bool { return r.Pinned || len(r.Volumes) > 0 }

// Summary is what the cluster is told of a sandbox, for when its node cannot be asked.
func Summary(r sandbox.Record) sandbox.Record {
	return sandbox.Record{
		ID: r.ID, Spec: sandbox.Spec{Tenant: r.Tenant, SnapshotTag: r.SnapshotTag, Labels: r.Labels}, Placement: sandbox.Placement{Node: r.Node},
		State: r.State, CreatedAt: r.CreatedAt, ForkedFrom: r.ForkedFrom, Family: sandbox.Family{Head: r.Family.Head},
		Hypervisor: r.Hypervisor, Isolation: r.Isolation, VCPUs: r.VCPUs, MemoryMiB: r.MemoryMiB, DiskMiB: r.DiskMiB,
	}
}

// RefuseStored is the Claim hook of a daemon without a cluster.
func RefuseStored(_ context.Context, e *sandbox.Editor) error {
	if e.Record().Ownership == "" {
		return nil
	}
	return errdefs.Conflict.Errorf("sandbox %s was stored in a cluster, where it may be running: only a node of that can change it", e.ID)
}

// claim makes a stored sandbox this node's alone. Until then another node may take it over, so nothing about it may change.
func (m *Migrator) claim(ctx context.Context, e *sandbox.Editor) error {
	if e.Record().Ownership == "" {
		return nil
	} else if err := m.updateOwn(ctx, e, func(r *Record) bool { r.Stored, r.Generation = false, r.Generation+1; return true }); err != nil {
		return err
	}
	return setOwnership(ctx, e, "")
}

func setOwnership(ctx context.Context, e *sandbox.Editor, ownership sandbox.Ownership) error {
	record := e.Record()
	record.Ownership = ownership
	return e.Save(ctx, record)
}

// updateOwn edits the Record of a sandbox if that is still this node's, and otherwise removes this node's copy.
func (m *Migrator) updateOwn(ctx context.Context, e *sandbox.Editor, edit func(*Record) bool) error {
	if err := m.RequireAPI("a stored sandbox"); err != nil {
		return err
	}
	record, err := m.Records.Update(ctx, e.ID, func(r *Record) bool { return r.Node == m.Key && edit(r) })
	if err != nil || record.IsOn(m.Key) {
		return err
	} else if err = moved(e.ID); record == nil {
		err = errdefs.NotFound.Errorf("sandbox %s not found: it was killed", e.ID)
	}
	return errors.Join(err, e.Remove(err))
}

// recheck drops the copy of a stored sandbox that is no longer this node's.
func (m *Migrator) recheck(ctx context.Context, s *sandbox.Sandbox) error {
	return s.LockRecord(ctx, func(e *sandbox.Editor) error {
		if e.Record().Ownership == "" {
			return nil
		}
		return m.updateOwn(ctx, e, func(*Record) bool { return false })
	})
}

// createRecord is for a sandbox that is this node's alone. It leaves a Record that exists as it is.
func (m *Migrator) createRecord(ctx context.Context, record sandbox.Record) error {
	if err := m.RequireAPI("storing a sandbox"); err != nil {
		return err
	}
	_, err := m.Records.Change(ctx, record.ID, func(current *Record) (*Record, error) {
		return cmp.Or(current, &Record{Node: m.Key, Sandbox: Summary(record), Platform: m.Snapshots.Platform()}), nil
	})
	return err
}

// Store puts a paused sandbox into the cluster's store. It can be woken meanwhile, and is then left alone.
func (m *Migrator) Store(ctx context.Context, id string) error {
	defer m.storing.Acquire(id)()
	record, err := m.Sandboxes.Record(ctx, id)
	if err != nil || record.State != sandbox.Paused || isPinned(record) {
		return err
	}
	bundle, err := m.upload(ctx, record)
	if err != nil {
		return err
	}
	_, err = m.Sandboxes.Operate(ctx, id, func(ctx context.Context, op *sandbox.Operation) error { // so that no resume is under way
		return op.LockRecord(ctx, func(e *sandbox.Editor) error {
			if !reflect.DeepEqual(e.Record(), record) {
				return nil
			}
			return m.offer(ctx, e, bundle)
		})
	})
	return err
}

// offer lets any node take a sandbox over.
func (m *Migrator) offer(ctx context.Context, e *sandbox.Editor, bundle objstore.Object) error {
	record := e.Record()
	// The cluster has a Record before any offer, so that a missing one can only mean a kill.
	if record.Ownership == "" {
		if err := m.createRecord(ctx, record); err != nil {
			return err
		} else if err := setOwnership(ctx, e, sandbox.Offered); err != nil {
			return err
		}
	}
	if err := m.updateOwn(ctx, e, func(r *Record) bool { r.Stored, r.Bundle, r.Sandbox = true, bundle, Summary(record); return true }); err != nil {
		return err
	}
	return setOwnership(ctx, e, sandbox.Stored)
}

// migrate pauses and stores a sandbox, and makes it another node's. Nothing wakes it in between.
func (m *Migrator) migrate(ctx context.Context, s *sandbox.Sandbox, to string) error {
	defer m.storing.Acquire(s.ID)()
	err := s.Operate(ctx, func(ctx context.Context, op *sandbox.Operation) error {
		if err := op.Pause(ctx, func(record *sandbox.Record) { record.Reason = "its node was drained" }); err != nil {
			return err
		}
		return s.LockRecord(ctx, func(e *sandbox.Editor) error {
			if bundle, err := m.upload(ctx, e.Record()); err != nil {
				return err
			} else if err := m.offer(ctx, e, bundle); err != nil {
				return err
			} else if _, err := m.reassign(ctx, s.ID, m.Key, to); err != nil {
				return err
			}
			return e.Remove(moved(s.ID))
		})
	})
	if err != nil {
		return err
	}
	return s.AwaitErased()
}
