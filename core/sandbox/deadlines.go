package sandbox

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/forkd/forkd/core/tenant"
)

const (
	// retryDelay follows a kill or a pause that failed.
	retryDelay = 10 * time.Second
	// busyTimeout is how long a guest that seems idle may take to list its processes.
	busyTimeout     = 10 * time.Second
	abandonedReason = "its lease was not renewed"
)

// Renew renews the sandboxes' leases, and returns the ids of those that are not here.
func (m *Manager) Renew(ctx context.Context, ids []string) (missing []string) {
	missing = []string{}
	for _, id := range ids {
		if s := m.Lookup(id); s == nil || !s.Record().VisibleTo(tenant.Caller(ctx)) {
			missing = append(missing, id)
		} else if abandoned := s.renew(); abandoned {
			if err := s.Edit(ctx, func(record *Record) error { record.reclaim(); return nil }); err != nil {
				slog.Warn("renewing a lease that had lapsed", "sandbox", id, "error", err)
			}
		}
	}
	return missing
}

// renew leaves the timer alone, which finds out when it fires.
func (s *Sandbox) renew() (abandoned bool) {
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

// due needs mu.
func (s *Sandbox) due() deadlines {
	m, record := s.m, s.record
	var due deadlines
	due.kill, due.pause = record.expiry()
	if !record.AbandonedAt.IsZero() {
		due.kill = earliest(due.kill, record.AbandonedAt.Add(m.LeaseGrace))
	} else if record.Lease > 0 && s.calls == 0 {
		due.lapse = latest(s.renewed, s.lastUsed).Add(record.Lease)
	}
	if record.Tentative {
		due.kill, due.lapse = earliest(due.kill, due.lapse), time.Time{}
	}
	// One whose VMM the host no longer has could not be woken.
	if s.instance != nil && record.IdlePause > 0 && s.calls == 0 && m.Snapshots.Platform().Restores(record.Platform) {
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

func (s *Sandbox) dueNow() deadlines {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.due()
}

// schedule sets the timer for the sandbox's next deadline. It needs mu, as setTimer does.
func (s *Sandbox) schedule() {
	due := s.due()
	s.setTimer(earliest(earliest(due.kill, due.pause), earliest(due.idle, due.lapse)))
}

func (s *Sandbox) setTimer(at time.Time) {
	if s.timer != nil {
		s.timer.Stop()
	}
	if !at.IsZero() && s.life.Err() == nil {
		s.timer = time.AfterFunc(time.Until(at), s.meetDeadline)
	}
}

func (s *Sandbox) meetDeadline() {
	ctx := s.AsOwner(context.Background())
	err := s.LockRecord(ctx, func(e *Editor) error {
		if isPast(s.dueNow().kill) {
			return e.kill(ctx)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.setTimer(s.due().kill) // which must not wait for the pause below
		return nil
	})
	if err == nil && s.life.Err() == nil {
		lookedIdle := s.askIfBusy()
		err = s.Operate(ctx, func(ctx context.Context, op *Operation) error { return op.pauseIfDue(ctx, lookedIdle) })
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil || s.life.Err() != nil {
		s.schedule()
		return
	}
	slog.Warn("killing or pausing a sandbox at its deadline", "sandbox", s.ID, "error", err)
	s.setTimer(time.Now().Add(retryDelay))
}

func (op *Operation) pauseIfDue(ctx context.Context, lookedIdle bool) error {
	op.mu.Lock()
	due := op.due()
	lapsed, idle := isPast(due.lapse), lookedIdle && isPast(due.idle)
	op.leaving = idle || lapsed // decided together, so that no call slips in between
	op.mu.Unlock()
	switch {
	case isPast(due.pause):
		return op.Pause(ctx, func(record *Record) {
			record.Lifecycle.Boot, record.Reason = record.Lifecycle.BootAfterDeadline, "its time to live has ended"
		})
	case lapsed && op.Record().State == Running:
		return op.Pause(ctx, op.abandon)
	case lapsed:
		return op.Edit(ctx, func(record *Record) error { op.abandon(record); return nil })
	case idle:
		return op.Pause(ctx, func(record *Record) { record.Reason = fmt.Sprintf("it was idle for %s", record.IdlePause) })
	}
	return nil
}

// abandon looks at the lease again, since that can be renewed or ended while the sandbox is being paused.
func (s *Sandbox) abandon(record *Record) {
	if !isPast(s.dueNow().lapse) {
		return
	} else if record.AbandonedAt = time.Now().UTC(); record.State == Paused {
		record.Reason = abandonedReason
	}
}

// askIfBusy learns when a sandbox that looks idle last ran a process, which needs no call to do so.
func (s *Sandbox) askIfBusy() (asked bool) {
	s.mu.Lock()
	inst, idle := s.instance, isPast(s.due().idle)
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

// leastAfterWaking is how long a sandbox whose time to live stands still during a pause has once it is woken.
const leastAfterWaking = 5 * time.Minute

// Lifecycle changes what a sandbox's time to live means. With the zero value it ends in a kill, also during a pause.
type Lifecycle struct {
	// RunningOnly spares a paused sandbox, and starts its time afresh when it wakes.
	RunningOnly bool `json:"running_only,omitempty"`
	// Pause takes the place of the kill. It needs RunningOnly.
	Pause bool `json:"pause,omitempty"`
	// The rest is kept for whoever wakes it: whether traffic should, and whether to boot it from its disk after a pause at its deadline, and now.
	WakeOnTraffic     bool `json:"wake_on_traffic,omitempty"`
	BootAfterDeadline bool `json:"boot_after_deadline,omitempty"`
	Boot              bool `json:"boot,omitempty"`
}

// expiry returns when it is to be killed, and when paused. Zero is never.
func (r Record) expiry() (kill, pause time.Time) {
	switch {
	case r.Lifecycle.Pause && r.State == Running:
		pause = r.ExpiresAt
	case !r.Lifecycle.Pause && (!r.Lifecycle.RunningOnly || r.State != Paused):
		kill = r.ExpiresAt
	}
	return kill, pause
}

// restartClock is for a sandbox that did not run until now.
func (r *Record) restartClock() {
	if r.Lifecycle.Boot = false; r.Lifecycle.RunningOnly && r.TTL > 0 {
		r.setTTL(max(r.TTL, leastAfterWaking))
	}
}
