package sandbox

import (
	"cmp"
	"context"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/label"
	"github.com/forkd/forkd/core/tenant"
)

// find treats another tenant's sandbox as one that does not exist.
func (m *Manager) find(ctx context.Context, id string) (*sandbox, error) {
	m.mu.Lock()
	s := m.sandboxes[id]
	m.mu.Unlock()
	if s != nil {
		if record, _ := s.current(); record.VisibleTo(tenant.Caller(ctx)) {
			return s, nil
		}
	}
	return nil, errdefs.NotFound.Errorf("sandbox %.80s not found", id)
}

// findPair finds two sandboxes of one tenant.
func (m *Manager) findPair(ctx context.Context, id, otherID string) (s, other *sandbox, err error) {
	if s, err = m.find(ctx, id); err == nil {
		other, err = m.find(ctx, otherID)
	}
	if err != nil {
		return nil, nil, err
	}
	record, _ := s.current()
	if second, _ := other.current(); second.Tenant != record.Tenant {
		return nil, nil, errdefs.Invalid.Errorf("the sandboxes %s and %s belong to different tenants", id, otherID)
	}
	return s, other, nil
}

// Get describes one sandbox.
func (m *Manager) Get(ctx context.Context, id string) (Status, error) {
	s, err := m.find(ctx, id)
	if err != nil {
		return Status{}, err
	}
	return s.status(), nil
}

// List describes the caller's sandboxes that have all the labels, the oldest first.
func (m *Manager) List(ctx context.Context, labels map[string]string) []Status {
	var statuses []Status
	for _, s := range m.all() {
		if record, _ := s.current(); record.VisibleTo(tenant.Caller(ctx)) && label.Match(record.Labels, labels) {
			statuses = append(statuses, s.status())
		}
	}
	slices.SortFunc(statuses, func(a, b Status) int { return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID)) })
	return statuses
}

// Count returns how many sandboxes are in a state.
func (m *Manager) Count(state State) (count int) {
	for _, s := range m.all() {
		if record, _ := s.current(); record.State == state {
			count++
		}
	}
	return count
}

// Record is Get without the cost of measuring the VM.
func (m *Manager) Record(ctx context.Context, id string) (record Record, err error) {
	s, err := m.find(ctx, id)
	if err == nil {
		record, _ = s.current()
	}
	return record, err
}

// Records is the same for List, in no order.
func (m *Manager) Records(ctx context.Context, labels map[string]string) (records []Record) {
	for _, s := range m.all() {
		if record, _ := s.current(); record.VisibleTo(tenant.Caller(ctx)) && label.Match(record.Labels, labels) {
			records = append(records, record)
		}
	}
	return records
}

// Settled is Get after the change that is under way, if one is.
func (m *Manager) Settled(ctx context.Context, id string) (Status, error) {
	return m.change(ctx, id, func(*sandbox) error { return nil })
}
