// Package migration stores paused sandboxes, and moves them between nodes.
//
// A sandbox belongs to one node: the one that its id names, unless it has a Record that says otherwise.
// It changes nodes only while it is paused and stored, and only by compare-and-swap of that Record.
//
// Lock order: draining, storing, then the sandbox's own.
package migration

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/cluster/kube"
	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/sandbox/outbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/objstore"
)

// transfersAtOnce bounds the sandboxes that are being stored, received or drained.
const transfersAtOnce = 4

// Record names the owner of a sandbox that has been stored at least once. It stays until the sandbox is killed.
type Record struct {
	// Node is the key of its owner.
	Node string `json:"node"`
	// Stored means that Bundle is its present state, and that any node may change Node.
	Stored bool            `json:"asleep"`
	Bundle objstore.Object `json:"parcel,omitzero"`
	// Generation rises with each claim, so that an offer that was delayed on its way fails its swap.
	Generation uint64            `json:"turn"`
	Sandbox    sandbox.Record    `json:"sandbox"`
	Platform   snapshot.Platform `json:"platform"`
}

// IsStored is false for nil.
func (r *Record) IsStored() bool { return r != nil && r.Stored }

// IsOn reports whether the record names a node. It is false for nil.
func (r *Record) IsOn(key string) bool { return r != nil && r.Node == key }

// OwnerOf returns the key of a sandbox's node.
func OwnerOf(id string, record *Record) string {
	if record != nil {
		return record.Node
	}
	return membership.KeyIn(id)
}

// family names those that go to one node together.
func family(record sandbox.Record) string { return cmp.Or(record.Family.Head, record.ID) }

// Migrator keeps this node's sandboxes and the cluster's Records in agreement.
type Migrator struct {
	*membership.Local
	Records *kube.Table[Record]
	// Pending has a value when there is work for Reconcile.
	Pending chan struct{}

	members *membership.Members
	history *history.Service
	outbox  *outbox.Service
	// storing and receiving have a lock for each sandbox.
	storing, receiving keyed.Locks
	draining           sync.Mutex
	// lookups bounds the questions to the API server that callers without a token can cause.
	lookups chan struct{}
}

// New is followed by Register.
func New(members *membership.Members) *Migrator {
	m := &Migrator{Local: members.Local, members: members, Pending: make(chan struct{}, 1), lookups: make(chan struct{}, 8)}
	m.Records = kube.NewTable[Record](m.API, kube.Custom("Sandbox", "sandboxes"), true)
	m.Records.OnChange = m.triggerIfStale
	return m
}

// Register adds the hooks to the node's sandboxes. A bundle has a sandbox's history and outbox too.
func (m *Migrator) Register(steps *history.Service, outboxes *outbox.Service) {
	m.history, m.outbox = steps, outboxes
	m.Sandboxes.Claim, m.Sandboxes.Fetch = m.claim, m.fetch
	m.Sandboxes.Register(sandbox.Hooks{
		Changed: func(s *sandbox.Sandbox, _ sandbox.Record) {
			if record := s.Record(); record.State == sandbox.Paused && record.Ownership == "" {
				m.Trigger()
			}
		},
		Removed: func(_ context.Context, s *sandbox.Sandbox) error { m.triggerIfStale(s.ID); return nil },
	})
}

// Trigger asks for a Reconcile.
func (m *Migrator) Trigger() {
	select {
	case m.Pending <- struct{}{}:
	default:
	}
}

func (m *Migrator) triggerIfStale(id string) {
	if m.Started.Load() && m.Records.Cached(id).IsOn(m.Key) != m.Sandboxes.Has(id) {
		m.Trigger()
	}
}

// InTransit reports whether a child that a guest has forked is stored. It asks nobody, since the guest names the ids.
func (m *Migrator) InTransit(parent, id string) bool {
	record := m.Records.Cached(id)
	return record.IsStored() && record.Sandbox.Family.Head != "" && record.Sandbox.ForkedFrom == parent
}

// Reconcile stores, drops, receives and takes over whatever the Records call for.
func (m *Migrator) Reconcile(ctx context.Context) {
	var group errgroup.Group
	group.SetLimit(transfersAtOnce)
	do := func(what, id string, work func() error) {
		group.Go(func() error {
			if err := work(); !isGone(err) {
				membership.Warn(ctx, what, err, "sandbox", id)
			}
			return nil
		})
	}
	for _, s := range m.Sandboxes.All() {
		switch own, record := s.Record(), m.Records.Cached(s.ID); {
		case own.Ownership != "" && !record.IsOn(m.Key):
			do("dropping a sandbox that has moved", s.ID, func() error { return m.recheck(ctx, s) })
		case own.State == sandbox.Paused && !isPinned(own) && (own.Ownership != sandbox.Stored || !record.Stored):
			do("storing a paused sandbox", s.ID, func() error { return m.Store(ctx, s.ID) })
		case record == nil && membership.KeyIn(s.ID) != m.Key: // it was forgotten while this node was lost
			do("making a sandbox known again", s.ID, func() error { return m.createRecord(ctx, own) })
		}
	}
	for id, record := range m.Records.All() {
		switch owner := m.members.Leases.Cached(record.Node); {
		case record.Node == m.Key && !m.Sandboxes.Has(id):
			do("receiving a sandbox", id, func() error { return m.receive(ctx, id) })
		case record.Node == m.Key || owner.IsLive() || (owner != nil && !record.Stored):
		case m.IsSelf(m.successor(record.Sandbox, record.Platform, record.Node)):
			do("taking over a sandbox", id, func() error { return m.takeOver(ctx, id, record) })
		}
	}
	_ = group.Wait()
}

func isGone(err error) bool { return errors.Is(err, errdefs.NotFound) || errors.Is(err, errMoved) }

// successor returns the node that is to have a sandbox that must leave its own, or nil.
func (m *Migrator) successor(record sandbox.Record, made snapshot.Platform, leaving string) *membership.Node {
	return m.members.Elect(family(record), func(n *membership.Node) bool {
		return n.Key != leaving && n.IsSchedulable() && n.Platform.Restores(made)
	})
}

// reassign is safe whatever has become of the old owner, since that claims before it wakes anything. It returns the record as it is then.
func (m *Migrator) reassign(ctx context.Context, id, from, to string) (*Record, error) {
	return m.Records.Update(ctx, id, func(r *Record) bool {
		isFree := r.Node == from && r.Stored
		r.Node = to
		return isFree
	})
}

// takeOver is for a record whose node is lost, or forgotten.
func (m *Migrator) takeOver(ctx context.Context, id string, record *Record) error {
	owner, err := m.members.Leases.Get(ctx, record.Node)
	if err != nil || owner.IsLive() {
		return err
	} else if !record.Stored && owner == nil {
		return m.Records.Delete(ctx, id, func(now *Record) bool { return now.Node == record.Node && !now.Stored })
	} else if _, err := m.reassign(ctx, id, record.Node, m.Key); err != nil {
		return err
	}
	return m.receive(ctx, id)
}

// receive sees to a record that names this node, for a sandbox that is not here: it was reassigned, or killed.
func (m *Migrator) receive(ctx context.Context, id string) error {
	unlock, err := m.receiving.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	if m.Sandboxes.Has(id) {
		return nil
	} else if err := m.RequireAPI("a stored sandbox"); err != nil {
		return err
	}
	// Read anew: the cache may be from before the claim of a kill.
	record, err := m.Records.Get(ctx, id)
	if err != nil || !record.IsOn(m.Key) {
		return err
	} else if !record.Stored {
		return m.Records.Delete(ctx, id, func(now *Record) bool { return now.Node == m.Key && !now.Stored })
	}
	return m.download(ctx, id, record.Bundle)
}
