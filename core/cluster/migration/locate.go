package migration

import (
	"context"
	"regexp"

	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
)

var idShape = regexp.MustCompile(`^sb-[0-9a-f]{24}$`)

// Locate returns the node that has a sandbox, or nil if this one is to answer for it. It comes before any token is checked.
// refresh is for a call that another node has sent here, since one of the two may be behind.
func (m *Migrator) Locate(ctx context.Context, id string, refresh bool) (_ *membership.Node, err error) {
	ctx = tenant.As(ctx, tenant.Admin)
	if m.IsDraining() && m.Sandboxes.Has(id) {
		_, _ = m.Sandboxes.Settled(ctx, id) // it may be on its way out
	}
	leases, record := m.members.Leases, m.Records.Cached(id)
	if !idShape.MatchString(id) || (m.Sandboxes.Has(id) && (record == nil || record.Node == m.Key)) {
		return nil, nil
	}
	if owner := leases.Cached(OwnerOf(id, record)); refresh || !owner.IsLive() || m.IsSelf(owner) {
		record = m.lookUp(ctx, id)
	}
	if record.IsStored() && record.Node != m.Key && !leases.Cached(record.Node).IsLive() {
		to := m.successor(record.Sandbox, record.Platform, record.Node)
		if to == nil {
			return nil, nil
		} else if err := m.RequireAPI("a stored sandbox"); err != nil {
			return nil, err
		} else if record, err = m.reassign(ctx, id, record.Node, to.Key); err != nil {
			return nil, err
		}
	}
	if key := OwnerOf(id, record); record.IsOn(m.Key) {
		return nil, m.receiveFamily(ctx, record)
	} else if owner := leases.Cached(key); key != m.Key && owner.IsLive() {
		return owner, nil
	} else if owner == nil && key != m.Key && !m.Connected.Load() {
		return nil, errdefs.Unavailable.Errorf("node %s does not know the node of sandbox %s, and cannot reach the Kubernetes API server", m.Name, id)
	}
	return nil, nil
}

// lookUp brings the cache of a sandbox's Record and of its node's Lease up to date, if it can.
func (m *Migrator) lookUp(ctx context.Context, id string) *Record {
	ctx, cancel := context.WithTimeout(ctx, membership.RefreshTimeout)
	defer cancel()
	if m.Connected.Load() {
		select {
		case m.lookups <- struct{}{}:
			defer func() { <-m.lookups }()
			_, _ = m.Records.Get(ctx, id)
			if key := OwnerOf(id, m.Records.Cached(id)); !m.members.Leases.Cached(key).IsLive() {
				_, _ = m.members.Leases.Get(ctx, key)
			}
		case <-ctx.Done():
		}
	}
	return m.Records.Cached(id)
}

// receiveFamily leaves no parent awake without the children that it may be waiting for.
func (m *Migrator) receiveFamily(ctx context.Context, member *Record) error {
	for id, record := range m.Records.All() {
		if family(record.Sandbox) != family(member.Sandbox) || !record.Stored {
			continue
		} else if record.Node != m.Key && !m.members.Leases.Cached(record.Node).IsLive() {
			if _, err := m.reassign(ctx, id, record.Node, m.Key); err != nil {
				return err
			}
		}
		if err := m.receive(ctx, id); err != nil {
			return err
		}
	}
	return nil
}
