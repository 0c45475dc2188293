package sandbox

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/idempotency"
	"github.com/forkd/forkd/core/vm"
)

// All returns every owner's sandboxes, in no order.
func (m *Manager) All() []*Sandbox {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.sandboxes))
}

// Lookup returns a sandbox whoever owns it, or nil.
func (m *Manager) Lookup(id string) *Sandbox {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.sandboxes[id]
}

// Has reports whether Lookup finds a sandbox.
func (m *Manager) Has(id string) bool { return m.Lookup(id) != nil }

// Find treats another tenant's sandbox as one that does not exist.
func (m *Manager) Find(ctx context.Context, id string) (*Sandbox, error) { return m.find(ctx, id, "") }

func (m *Manager) find(ctx context.Context, id, beside string) (*Sandbox, error) {
	if s := m.Lookup(id); s != nil && s.Record().VisibleTo(tenant.Caller(ctx)) {
		return s, nil
	}
	return nil, cmp.Or(m.Missing(ctx, id, beside), errdefs.NotFound.Errorf("sandbox %.80s not found", id))
}

// FindPair finds two sandboxes of one tenant.
func (m *Manager) FindPair(ctx context.Context, id, otherID string) (s, other *Sandbox, err error) {
	if s, err = m.Find(ctx, id); err == nil {
		other, err = m.find(ctx, otherID, id)
	}
	if err == nil && s.Record().Tenant != other.Record().Tenant {
		err = errdefs.Invalid.Errorf("the sandboxes %s and %s belong to different tenants", id, otherID)
	}
	return s, other, err
}

// Get describes one sandbox.
func (m *Manager) Get(ctx context.Context, id string) (Status, error) {
	s, err := m.Find(ctx, id)
	if err != nil {
		return Status{}, err
	}
	return s.Status(), nil
}

// Record is Get without the cost of measuring the VM.
func (m *Manager) Record(ctx context.Context, id string) (Record, error) {
	s, err := m.Find(ctx, id)
	if err != nil {
		return Record{}, err
	}
	return s.Record(), nil
}

// Settled is Get after the operation that is under way, if one is.
func (m *Manager) Settled(ctx context.Context, id string) (Status, error) {
	return m.Operate(ctx, id, func(context.Context, *Operation) error { return nil })
}

// Query chooses among the sandboxes that a caller may know of.
type Query struct {
	Caller string
	Labels map[string]string
	// Call, if set, chooses those that it has started.
	Call idempotency.ID
	// Measured asks for each VM's memory too.
	Measured bool
}

// Matches reports whether the query chooses a sandbox.
func (q Query) Matches(record Record) bool {
	return record.VisibleTo(q.Caller) && label.Match(record.Labels, q.Labels) && (q.Call == 0 || q.Call == record.Call)
}

// List answers a query for the caller in ctx, the oldest first.
func (m *Manager) List(ctx context.Context, query Query) []Status {
	query.Caller = tenant.Caller(ctx)
	return slices.SortedFunc(slices.Values(m.Select(query)), OldestFirst)
}

// OldestFirst orders sandboxes.
func OldestFirst(a, b Status) int {
	return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID))
}

// Select answers a query, in no order.
func (m *Manager) Select(query Query) (statuses []Status) {
	for _, s := range m.All() {
		if record := s.Record(); query.Matches(record) && query.Measured {
			statuses = append(statuses, s.Status())
		} else if query.Matches(record) {
			statuses = append(statuses, Status{Record: record})
		}
	}
	return statuses
}

// Count returns how many sandboxes are in each state, of those whose owner is chosen.
func (m *Manager) Count(chosen func(owner string) bool) map[State]int {
	counts := map[State]int{}
	for _, s := range m.All() {
		if record := s.Record(); chosen(record.Tenant) {
			counts[record.State]++
		}
	}
	return counts
}

// StartedBy returns the sandboxes that this very call has started already, perhaps under the last daemon.
func (m *Manager) StartedBy(ctx context.Context) (statuses []Status) {
	m.mu.Lock()
	children := slices.Clone(m.byCall[idempotency.Of(ctx)])
	m.mu.Unlock()
	for _, s := range children {
		statuses = append(statuses, s.Status())
	}
	return statuses
}

// MachineOf is empty if the sandbox has moved on meanwhile.
func (m *Manager) MachineOf(record Record) vm.Machine {
	head, err := m.Snapshots.AcquireID(record.Head.Snapshot)
	if err != nil {
		return vm.Machine{}
	}
	defer m.Snapshots.Release(context.Background(), head.Ref())
	return head.Machine
}
