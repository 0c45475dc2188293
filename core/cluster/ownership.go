package cluster

import (
	"context"
	"errors"
	"reflect"
	"sync"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/tenant"
)

// ErrMoved is wrapped by the error for a sandbox that another node has now.
var ErrMoved = errors.New("has moved to another node: try again")

func moved(id string) error { return errdefs.Unavailable.Errorf("sandbox %s %w", id, ErrMoved) }

// isPinned reports whether a sandbox needs something that only its node has.
func isPinned(r sandbox.Record) bool { return r.Pinned || len(r.Volumes) > 0 }

// briefOf is what the cluster is told of a sandbox, for when its node cannot be asked.
func briefOf(r sandbox.Record) sandbox.Record {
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
func (c *Cluster) claim(ctx context.Context, e *sandbox.Editor) error {
	if e.Record().Ownership == "" {
		return nil
	} else if err := c.changeOwn(ctx, e, func(k *kept) { k.Asleep, k.Turn = false, k.Turn+1 }); err != nil {
		return err
	}
	return setOwnership(ctx, e, "")
}

func setOwnership(ctx context.Context, e *sandbox.Editor, ownership sandbox.Ownership) error {
	record := e.Record()
	record.Ownership = ownership
	return e.Save(ctx, record)
}

// changeOwn edits the cluster's record of a sandbox if that is still this node's, and otherwise removes this node's copy. A nil edit only looks.
func (c *Cluster) changeOwn(ctx context.Context, e *sandbox.Editor, edit func(*kept)) error {
	if err := c.requireTouch("a stored sandbox"); err != nil {
		return err
	}
	_, err := c.kept.Change(ctx, e.ID, func(current *kept) (*kept, error) {
		switch {
		case current == nil:
			return nil, errdefs.NotFound.Errorf("sandbox %s not found: it was killed", e.ID)
		case current.Node != c.member.Key:
			return nil, moved(e.ID)
		case edit == nil:
			return current, nil
		}
		next := *current
		edit(&next)
		return &next, nil
	})
	if errors.Is(err, ErrMoved) || errors.Is(err, errdefs.NotFound) {
		return errors.Join(err, e.Remove(err))
	}
	return err
}

// recheck drops the copy of a stored sandbox that is no longer this node's.
func (c *Cluster) recheck(ctx context.Context, id string) error {
	s, err := c.Sandboxes.Find(tenant.As(ctx, tenant.Admin), id)
	if err != nil {
		return err
	}
	return s.LockRecord(ctx, func(e *sandbox.Editor) error {
		if e.Record().Ownership == "" {
			return nil
		}
		return c.changeOwn(ctx, e, nil)
	})
}

// storing is held while a sandbox is being sent to the store.
var storing = sandbox.Attachment[sync.Mutex]{}

// store puts a paused sandbox into the cluster's store. It can be woken meanwhile, and is then left alone.
func (c *Cluster) store(ctx context.Context, id string) error {
	s, err := c.Sandboxes.Find(tenant.As(ctx, tenant.Admin), id)
	if err != nil {
		return err
	}
	storing.Of(s).Lock()
	defer storing.Of(s).Unlock()
	record := s.Record()
	if record.State != sandbox.Paused || isPinned(record) {
		return nil
	}
	sent, err := c.send(ctx, record)
	if err != nil {
		return err
	}
	return s.Operate(ctx, func(ctx context.Context, _ *sandbox.Operation) error { // so that no resume is under way
		return s.LockRecord(ctx, func(e *sandbox.Editor) error {
			if !reflect.DeepEqual(e.Record(), record) {
				return nil
			}
			return c.offer(ctx, e, sent)
		})
	})
}

// offer lets any node take a sandbox over.
func (c *Cluster) offer(ctx context.Context, e *sandbox.Editor, sent objstore.Object) error {
	record := e.Record()
	// The cluster has a record before any offer, so that a missing one can only mean a kill.
	if record.Ownership == "" {
		if err := c.enrol(ctx, record); err != nil {
			return err
		} else if err := setOwnership(ctx, e, sandbox.Offered); err != nil {
			return err
		}
	}
	if err := c.changeOwn(ctx, e, func(k *kept) { k.Asleep, k.Parcel, k.Sandbox = true, sent, briefOf(record) }); err != nil {
		return err
	}
	return setOwnership(ctx, e, sandbox.Stored)
}

// migrate pauses and stores a sandbox, and makes it the heir's. Nothing wakes it in between.
func (c *Cluster) migrate(ctx context.Context, id string, heir *Node) error {
	s, err := c.Sandboxes.Find(ctx, id)
	if err != nil {
		return err
	}
	storing.Of(s).Lock()
	defer storing.Of(s).Unlock()
	err = s.Operate(ctx, func(ctx context.Context, op *sandbox.Operation) error {
		if err := op.Pause(ctx, func(*sandbox.Record) {}); err != nil {
			return err
		}
		return s.LockRecord(ctx, func(e *sandbox.Editor) error {
			sent, err := c.send(ctx, e.Record())
			if err == nil {
				err = c.offer(ctx, e, sent)
			}
			if err == nil {
				_, err = c.handOver(ctx, id, c.member.Key, heir)
			}
			if err != nil {
				return err
			}
			return e.Remove(moved(id))
		})
	})
	if err != nil {
		return err
	}
	return s.AwaitErased()
}
