package sandbox

import (
	"context"
	"log/slog"
	"time"
)

const (
	// retryDelay follows a kill or a pause that failed.
	retryDelay = 10 * time.Second
	// busyTimeout is how long a guest that seems idle may take to list its processes.
	busyTimeout     = 10 * time.Second
	abandonedReason = "its lease was not renewed"
)

// Renew renews the sandboxes' leases, and returns the ids of those that are gone.
func (m *Manager) Renew(ctx context.Context, ids []string) (missing []string) {
	if missing = m.RenewHere(ctx, ids); m.parts.Fleet != nil && len(missing) > 0 {
		return m.parts.Fleet.Renew(ctx, missing)
	}
	return missing
}

// RenewHere leaves out the other nodes of a cluster.
func (m *Manager) RenewHere(ctx context.Context, ids []string) (missing []string) {
	missing = []string{}
	for _, id := range ids {
		s := m.findHere(ctx, id)
		if s == nil {
			missing = append(missing, id)
		} else if abandoned := s.renew(); abandoned {
			if _, err := m.change(ctx, id, func(s *sandbox) error { return m.amend(s, (*Record).reclaim) }); err != nil {
				slog.Warn("renewing a lease that had lapsed", "sandbox", id, "error", err)
			}
		}
	}
	return missing
}

// renew leaves the timer alone, which finds out when it fires.
func (s *sandbox) renew() (abandoned bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.renewed = time.Now()
	return !s.record.AbandonedAt.IsZero()
}

func (r *Record) reclaim() {
	if r.AbandonedAt = (time.Time{}); r.Reason == abandonedReason {
		r.Reason = ""
	}
}

// deadlines are when something is due for a sandbox. Zero is never.
type deadlines struct{ kill, pause, idle, lapse time.Time }

// deadlinesOf needs mu.
func (m *Manager) deadlinesOf(s *sandbox) deadlines {
	record := s.record
	var due deadlines
	due.kill, due.pause = record.expiry()
	if !record.AbandonedAt.IsZero() {
		due.kill = earliest(due.kill, record.AbandonedAt.Add(m.parts.LeaseGrace))
	} else if record.Lease > 0 && s.calls == 0 {
		due.lapse = latest(s.renewed, s.lastUsed).Add(record.Lease)
	}
	// One whose VMM the host no longer has could not be woken.
	if s.instance != nil && record.IdlePause > 0 && s.calls == 0 && m.parts.Snapshots.Platform().Restores(record.Platform) {
		due.idle = latest(s.lastUsed, s.lastBusy).Add(record.IdlePause)
	}
	return due
}

func earliest(a, b time.Time) time.Time {
	if a.IsZero() || (!b.IsZero() && b.Before(a)) {
		return b
	}
	return a
}

func latest(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

func isPast(deadline time.Time) bool { return !deadline.IsZero() && !time.Now().Before(deadline) }

// schedule sets the timer for the sandbox's next deadline. It needs mu.
func (m *Manager) schedule(s *sandbox) {
	due := m.deadlinesOf(s)
	m.setTimer(s, earliest(earliest(due.kill, due.pause), earliest(due.idle, due.lapse)))
}

func (m *Manager) setTimer(s *sandbox, at time.Time) {
	if s.timer != nil {
		s.timer.Stop()
	}
	if !at.IsZero() {
		s.timer = time.AfterFunc(time.Until(at), func() { m.meetDeadline(s) })
	}
}

func (m *Manager) meetDeadline(s *sandbox) {
	lookedIdle := m.askIfBusy(s)
	s.mu.Lock()
	doomed := isPast(m.deadlinesOf(s).kill)
	s.mu.Unlock()
	if doomed {
		defer s.announceKill()()
	}
	s.change.Lock()
	defer s.change.Unlock()
	if s.gone != nil {
		return
	}
	s.mu.Lock()
	id, due := s.record.ID, m.deadlinesOf(s)
	lapsed, idle := isPast(due.lapse), lookedIdle && isPast(due.idle)
	expired := isPast(due.kill) || (lapsed && s.record.Tentative)
	s.leaving = idle || lapsed // decided together, so that no call slips in between
	s.mu.Unlock()

	var err error
	switch ctx := context.Background(); {
	case expired:
		err = m.kill(ctx, s)
	case isPast(due.pause):
		err = m.pause(ctx, s, func(record *Record) { record.Lifecycle.Boot = record.Lifecycle.BootAfterDeadline })
	case lapsed:
		err = m.abandon(ctx, s)
	case idle:
		err = m.pause(ctx, s)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.leaving = false; err == nil {
		m.schedule(s)
		return
	}
	slog.Warn("killing or pausing a sandbox at its deadline", "sandbox", id, "error", err)
	m.setTimer(s, time.Now().Add(retryDelay))
}

// askIfBusy learns when a sandbox that looks idle last ran a process, which needs no call to do so.
func (m *Manager) askIfBusy(s *sandbox) (asked bool) {
	s.mu.Lock()
	inst, idle := s.instance, isPast(m.deadlinesOf(s).idle)
	s.mu.Unlock()
	if !idle {
		return false
	}
	ctx, cancel := context.WithTimeout(context.Background(), busyTimeout)
	defer cancel()
	busy, _ := inst.Guest.LastBusy(ctx) // one that does not answer is better off paused
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastBusy = earliest(time.Now(), latest(busy, s.lastUsed)) // the guest's clock may say anything
	return true
}

func (m *Manager) abandon(ctx context.Context, s *sandbox) error {
	mark := func(record *Record) {
		if record.AbandonedAt = time.Now().UTC(); record.State == Paused {
			record.Reason = abandonedReason
		}
	}
	if record, _ := s.current(); record.State == Running {
		return m.pause(ctx, s, mark)
	}
	return m.amend(s, mark)
}
