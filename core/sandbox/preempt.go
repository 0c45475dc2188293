package sandbox

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// preemptibleWait is the default of wait_secs for such a sandbox, whose calls should not fail because it has given way.
	preemptibleWait = 10 * time.Minute
	// askAgainAfter spares a guest that was running a process the same question at each look for room.
	askAgainAfter   = time.Second
	preemptedReason = "it was idle, and gave its memory to another sandbox"
)

func (r Record) preemptibleVMs() int64 {
	if r.Preemptible && r.State == Running {
		return 1
	}
	return 0
}

// IdleSince is when its last call ended. It is zero unless the sandbox runs, with no call in flight.
func (s *Sandbox) IdleSince() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.instance == nil || s.leaving || s.calls > 0 {
		return time.Time{}
	}
	return s.lastUsed
}

// preempter is the admission controller's way to the sandboxes.
type preempter struct{ m *Manager }

func (p preempter) Count() int { return int(p.m.preemptible.Load()) }

func (p preempter) Preempt(ctx context.Context) bool {
	type candidate struct {
		*Sandbox
		since time.Time
	}
	var idle []candidate
	for _, s := range p.m.All() {
		// One whose VMM the host no longer has could not be woken.
		if record, since := s.Record(), s.IdleSince(); record.Preemptible && !since.IsZero() && p.m.Snapshots.Platform().Restores(record.Platform) {
			idle = append(idle, candidate{s, since})
		}
	}
	slices.SortFunc(idle, func(a, b candidate) int { return a.since.Compare(b.since) })
	return slices.ContainsFunc(idle, func(c candidate) bool { return ctx.Err() == nil && c.preempt(ctx) })
}

// preempt passes over a sandbox that has an operation under way, which may be the very one that needs the room.
func (s *Sandbox) preempt(ctx context.Context) (paused bool) {
	if len(s.operating) > 0 || !s.preempting.CompareAndSwap(false, true) {
		return false
	}
	defer s.preempting.Store(false)
	if s.runsProcess(ctx) {
		return false
	}
	err := s.Operate(s.AsOwner(context.WithoutCancel(ctx)), func(ctx context.Context, op *Operation) error {
		op.mu.Lock()
		paused = op.instance != nil && op.calls == 0
		op.leaving = paused // decided together, so that no call slips in between
		op.mu.Unlock()
		if !paused {
			return nil
		}
		return op.Pause(ctx, func(record *Record) { record.Reason = preemptedReason })
	})
	if err != nil && s.life.Err() == nil {
		slog.Warn("pausing a sandbox to make room", "sandbox", s.ID, "error", err)
		s.spare(time.Now().Add(retryDelay))
	}
	return paused && err == nil
}

func (s *Sandbox) runsProcess(ctx context.Context) bool {
	asked := time.Now()
	s.mu.Lock()
	inst, spared := s.instance, asked.Before(s.sparedUntil)
	s.mu.Unlock()
	if inst == nil || spared {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, busyTimeout)
	defer cancel()
	processes, _ := inst.Guest.Processes(ctx) // one that does not answer is better off paused
	running := slices.ContainsFunc(processes, func(p *wire.Process) bool { return p.GetKeep() == wire.Keep_KEEP_PROCESS && p.GetExit() == nil })
	if running {
		s.spare(asked.Add(askAgainAfter))
	}
	return running
}

func (s *Sandbox) spare(until time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sparedUntil = until
}
