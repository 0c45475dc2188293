package sandbox

import (
	"context"
	"log/slog"
	"time"

	"github.com/forkd/forkd/core/label"
)

// retryDelay follows an expiry or an idle pause that failed.
const retryDelay = 10 * time.Second

// Settings can be changed while a sandbox lives. What is nil stays as it is.
type Settings struct {
	Labels map[string]string
	// TTL kills the sandbox after this long, and IdlePause pauses it after this long without a call. 0 is never.
	TTL, IdlePause *time.Duration
}

func (settings Settings) apply(record *Record) {
	if settings.Labels != nil {
		record.Labels = settings.Labels
	}
	if settings.TTL != nil {
		record.setTTL(*settings.TTL)
	}
	if settings.IdlePause != nil {
		record.IdlePause = *settings.IdlePause
	}
}

// Update changes a sandbox's settings. It does not wake it.
func (m *Manager) Update(ctx context.Context, id string, settings Settings) (Status, error) {
	if err := label.Check(settings.Labels); err != nil {
		return Status{}, err
	}
	return m.change(id, func(s *sandbox) error {
		record, inst := s.current()
		settings.apply(&record)
		release, err := m.save(ctx, s, record, inst)
		if err == nil {
			release()
		}
		return err
	})
}

// idleAt is when the sandbox will have been idle for long enough, or zero. It needs mu.
func (s *sandbox) idleAt() time.Time {
	if s.instance == nil || s.record.IdlePause == 0 || s.calls > 0 {
		return time.Time{}
	}
	return s.lastUsed.Add(s.record.IdlePause)
}

// schedule sets the timer for the sandbox's next deadline. It needs mu.
func (m *Manager) schedule(s *sandbox) {
	next := s.record.ExpiresAt
	if idle := s.idleAt(); next.IsZero() || (!idle.IsZero() && idle.Before(next)) {
		next = idle
	}
	m.setTimer(s, next)
}

func (m *Manager) setTimer(s *sandbox, at time.Time) {
	if s.timer != nil {
		s.timer.Stop()
	}
	if !at.IsZero() {
		s.timer = time.AfterFunc(time.Until(at), func() { m.meetDeadline(s) })
	}
}

func isPast(deadline time.Time) bool { return !deadline.IsZero() && !time.Now().Before(deadline) }

func (m *Manager) meetDeadline(s *sandbox) {
	s.change.Lock()
	defer s.change.Unlock()
	if s.gone != nil {
		return
	}
	s.mu.Lock()
	id, expired, idle := s.record.ID, isPast(s.record.ExpiresAt), isPast(s.idleAt())
	s.leaving = idle // decided together, so that no call slips in between
	s.mu.Unlock()

	var err error
	if expired {
		err = m.kill(context.Background(), s)
	} else if idle {
		err = m.pause(context.Background(), s)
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
