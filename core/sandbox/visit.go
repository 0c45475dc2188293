package sandbox

import (
	"context"
	"errors"
	"time"

	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/vm"
)

// Visit is a call to a running guest.
type Visit struct {
	Sandbox *Sandbox
	Guest   *guest.Client
	// Record is the sandbox as it was when the call began.
	Record Record
}

// Visit runs a call to a sandbox's guest, waking it if need be. The sandbox is not idle meanwhile.
func (m *Manager) Visit(ctx context.Context, id string, call func(Visit) error) error {
	s, err := m.Find(ctx, id)
	if err != nil {
		return err
	}
	visit, entered := s.enter()
	if !entered {
		if err := s.awake(ctx, ResumeOptions{}, func() { visit, _ = s.enter() }); err != nil {
			return err
		}
	}
	defer s.leave()
	err = call(visit)
	if _, died := errors.AsType[*vm.Death](err); died { // whoever gets this error finds the sandbox failed
		_ = s.settle(ctx)
	}
	return err
}

func (s *Sandbox) enter() (_ Visit, entered bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.instance == nil || s.leaving {
		return Visit{}, false
	}
	s.calls++
	return Visit{s, s.instance.Guest, s.record}, true
}

func (s *Sandbox) leave() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls--
	if s.lastUsed = time.Now(); s.record.IdlePause > 0 || s.record.Lease > 0 {
		s.schedule()
	}
}
