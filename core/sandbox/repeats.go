package sandbox

import (
	"context"
	"slices"

	"github.com/forkd/forkd/core/tenant/idempotency"
)

// startedBy returns the sandboxes that this very call has started already, perhaps under the last daemon.
func (m *Manager) startedBy(ctx context.Context) (statuses []Status) {
	m.mu.Lock()
	children := slices.Clone(m.byCall[idempotency.Of(ctx)])
	m.mu.Unlock()
	for _, s := range children {
		statuses = append(statuses, s.status())
	}
	return statuses
}

// repeated adds those that other nodes have started for it.
func (m *Manager) repeated(ctx context.Context, spec Spec) []Status {
	statuses := m.startedBy(ctx)
	if m.parts.Fleet != nil && len(statuses) > 0 && len(statuses) < spec.Count {
		statuses = append(statuses, m.parts.Fleet.Others(ctx, Query{Call: idempotency.Of(ctx), Measured: true})...)
	}
	return statuses
}

// noteCall and forgetCall need the Manager's mu.
func (m *Manager) noteCall(s *sandbox, call idempotency.ID) {
	if call != 0 {
		m.byCall[call] = append(m.byCall[call], s)
	}
}

func (m *Manager) forgetCall(s *sandbox, call idempotency.ID) {
	if m.byCall[call] = slices.DeleteFunc(m.byCall[call], func(other *sandbox) bool { return other == s }); len(m.byCall[call]) == 0 {
		delete(m.byCall, call)
	}
}
