package sandbox

import (
	"context"
	"errors"

	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
)

// findHere treats another tenant's sandbox as one that does not exist.
func (m *Manager) findHere(ctx context.Context, id string) *sandbox {
	m.mu.Lock()
	s := m.sandboxes[id]
	m.mu.Unlock()
	if s != nil {
		if record, _ := s.current(); record.VisibleTo(tenant.Caller(ctx)) {
			return s
		}
	}
	return nil
}

func (m *Manager) find(ctx context.Context, id string) (*sandbox, error) {
	if s := m.findHere(ctx, id); s != nil {
		return s, nil
	} else if record := m.stranded(ctx, id); record != nil {
		return nil, strandedError(*record)
	}
	return nil, errdefs.NotFound.Errorf("sandbox %.80s not found", id)
}

// findPair finds two sandboxes of one tenant.
func (m *Manager) findPair(ctx context.Context, id, otherID string) (s, other *sandbox, err error) {
	if s, err = m.find(ctx, id); err == nil {
		if other, err = m.find(ctx, otherID); errors.Is(err, errdefs.NotFound) && m.parts.Fleet != nil {
			err = errdefs.NotFound.Errorf("sandbox %.80s not found on node %s, which has %s: both must be on one node", otherID, m.node(), id)
		}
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
	if lost, ok := errors.AsType[errStranded](err); ok {
		return Status{Record: lost.record}, nil
	} else if err != nil {
		return Status{}, err
	}
	return s.status(), nil
}

// List describes the caller's sandboxes that have all the labels, the oldest first.
func (m *Manager) List(ctx context.Context, labels map[string]string) []Status {
	return m.selectAll(ctx, Query{Caller: tenant.Caller(ctx), Labels: labels, Measured: true})
}

// Matches reports whether the query chooses a sandbox.
func (q Query) Matches(record Record) bool {
	return record.VisibleTo(q.Caller) && label.Match(record.Labels, q.Labels) && (q.Call == 0 || q.Call == record.Call)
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
	if lost, ok := errors.AsType[errStranded](err); ok {
		return lost.record, nil
	} else if err == nil {
		record, _ = s.current()
	}
	return record, err
}

// Records is the same for List.
func (m *Manager) Records(ctx context.Context, labels map[string]string) (records []Record) {
	for _, status := range m.selectAll(ctx, Query{Caller: tenant.Caller(ctx), Labels: labels}) {
		records = append(records, status.Record)
	}
	return records
}

// Settled is Get after the change that is under way, if one is.
func (m *Manager) Settled(ctx context.Context, id string) (Status, error) {
	return m.change(ctx, id, func(*sandbox) error { return nil })
}
