package sandbox

import (
	"context"
	"slices"

	"github.com/forkd/forkd/core/once"
)

// startedBy returns the sandboxes that this very call has started already, perhaps under the last daemon.
func (m *Manager) startedBy(ctx context.Context) (statuses []Status) {
	m.mu.Lock()
	children := slices.Clone(m.byCall[once.Of(ctx)])
	m.mu.Unlock()
	for _, s := range children {
		statuses = append(statuses, s.status())
	}
	return statuses
}

// noteCall and forgetCall need the Manager's mu.
func (m *Manager) noteCall(s *sandbox, call once.ID) {
	if call != 0 {
		m.byCall[call] = append(m.byCall[call], s)
	}
}

func (m *Manager) forgetCall(s *sandbox, call once.ID) {
	if m.byCall[call] = slices.DeleteFunc(m.byCall[call], func(other *sandbox) bool { return other == s }); len(m.byCall[call]) == 0 {
		delete(m.byCall, call)
	}
}
