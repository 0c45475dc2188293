package sandbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant/event"
	"github.com/forkd/forkd/core/vm"
)

// Kill ends a sandbox and erases all that it owns. It cancels the operation that is under way.
func (m *Manager) Kill(ctx context.Context, id string) error {
	ctx = context.WithoutCancel(ctx) // a caller that hangs up still wants it gone
	s, err := m.Find(ctx, id)
	if err == nil {
		err = s.LockRecord(ctx, func(e *Editor) error { return e.kill(ctx) })
	}
	if err != nil {
		return err
	}
	return s.AwaitErased()
}

// KillAll goes on after an error, and passes over those that are gone.
func (m *Manager) KillAll(ctx context.Context, ids []string) (err error) {
	for _, id := range ids {
		if failure := m.Kill(ctx, id); !errors.Is(failure, errdefs.NotFound) {
			err = errors.Join(err, failure)
		}
	}
	return err
}

func (e *Editor) kill(ctx context.Context) error {
	if err := e.m.Claim(ctx, e); err != nil {
		return err
	}
	return e.Remove(errdefs.NotFound.Errorf("sandbox %s not found: it was killed", e.ID))
}

// Remove ends the sandbox's life on this host. why is the error for calls to it: NotFound for a kill.
// What it had is erased in the background, once the operation that is under way has let go.
func (e *Editor) Remove(why error) error {
	s, m := e.Sandbox, e.m
	record, inst := s.current()
	// The record goes first: what a crash leaves after that belongs to nobody, and is swept.
	if err := m.records.Delete(s.ID); err != nil {
		return err
	}
	s.removed = true
	e.endLife(why)
	if inst != nil {
		inst.Retire()
	}
	m.forget(s)
	if s.WasKilled() {
		m.Events.Publish(event.Removed, record)
	}
	go func() {
		defer close(s.erased)
		s.eraseErr = s.erase(s.AsOwner(context.Background()))
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.erasing, s)
	}()
	return nil
}

// endLife also ends every wait for the guest. Calls to the plugins are seen through.
func (e *Editor) endLife(why error) {
	e.end(why)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.setTimer(time.Time{}); e.instance != nil {
		e.instance.Guest.Close(why)
	}
}

// letGo waits for the last operation of a sandbox whose life has ended. No other can follow.
func (s *Sandbox) letGo() {
	_ = s.operating.Acquire(context.Background())
	defer s.operating.Release()
	_, inst := s.current()
	(&Operation{Sandbox: s}).endCalls(inst, context.Cause(s.life))
}

func (s *Sandbox) erase(ctx context.Context) error {
	if _, inst := s.current(); inst != nil && len(s.operating) > 0 { // its VM must outlast a capture, and goes offline meanwhile
		_ = inst.SetEgress(ctx, vm.Egress{Policy: vm.PolicyOf(Network{Allow: []string{}})})
	}
	s.letGo()
	s.m.Volumes.End(s.ID)
	err := s.retire(ctx, s.Record())
	for _, h := range s.m.hooks {
		if h.Removed == nil {
			continue
		}
		err = errors.Join(err, s.m.Launcher.Reconciler.Do(ctx, "erasing sandbox "+s.ID, func(ctx context.Context) error {
			if s.m.Has(s.ID) { // one that has moved away may be back, with files of the same names
				return nil
			}
			return h.Removed(ctx, s)
		}))
	}
	if err != nil {
		return fmt.Errorf("sandbox %s is gone, and the daemon goes on trying to erase what it had: %w", s.ID, err)
	}
	return nil
}

// AwaitErased follows a Remove that has succeeded. Hold none of the sandbox's locks.
func (s *Sandbox) AwaitErased() error {
	<-s.erased
	return s.eraseErr
}
