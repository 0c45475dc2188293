package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
)

// Pause puts a sandbox on disk and ends its VM. Calls in flight carry on when it wakes.
func (m *Manager) Pause(ctx context.Context, id string) (Status, error) {
	status, err := m.change(ctx, id, func(s *sandbox) error { return m.pause(ctx, s) })
	if err != nil {
		return status, err
	}
	return m.storePaused(ctx, status), nil
}

// pause stores the edits with the new state, so that nobody sees one without the other. It skips them if the sandbox is paused already.
func (m *Manager) pause(ctx context.Context, s *sandbox, edits ...func(*Record)) error {
	old, inst := s.current()
	if old.State == Paused {
		return nil
	}
	s.setLeaving(true)
	defer s.setLeaving(false)
	b, err := m.beginBranch(ctx, s, snapshot.BranchOptions{Naming: snapshot.Naming{BranchedFrom: old.ID}, Hold: true, Flushed: s.flush(ctx)})
	if err != nil {
		return err
	}
	ctx = context.WithoutCancel(ctx)
	defer b.Close(ctx, nil)
	manifest, err := b.Commit(ctx)
	if err != nil {
		return errors.Join(err, inst.Resume(ctx))
	}
	defer m.parts.Snapshots.Release(ctx, manifest.Hold())
	record := old
	record.PastDenials = m.lastDenials(ctx, old)
	record.State, record.Instance, record.Mapped, record.Head = Paused, "", nil, manifest.Hold()
	if summary := m.parts.Snapshots.Summarize(manifest); summary.Unusable != nil {
		record.Warning = "it cannot be woken: " + summary.Unusable.Error()
	} else {
		record.Warning = summary.Warning
	}
	for _, edit := range edits {
		edit(&record)
	}
	release, err := m.save(ctx, s, record, nil)
	if err != nil {
		return errors.Join(err, inst.Resume(ctx))
	}
	s.history.Sync()
	s.parked = inst.Park()
	inst.Detach(errors.New("it was paused"))
	m.retireQuietly(ctx, old, release)
	return nil
}

// retireQuietly is for after a change that has succeeded. The next start-up sweeps what it leaves.
func (m *Manager) retireQuietly(ctx context.Context, old Record, release func()) {
	if err := m.retire(ctx, old, release); err != nil {
		slog.Error("removing a sandbox's old VM", "sandbox", old.ID, "error", err)
	}
}

// Resume wakes a paused sandbox. One that runs is left alone. wait is how long to queue for room, or nil for the sandbox's own.
func (m *Manager) Resume(ctx context.Context, id string, wait *time.Duration) (Status, error) {
	return m.awake(ctx, id, wait, func(*sandbox) {})
}

func (m *Manager) wake(ctx context.Context, s *sandbox) error {
	record, _ := s.current()
	switch record.State {
	case Running:
		return nil
	case Failed:
		return failedError(record)
	}
	head, err := m.takeHead(ctx, s)
	if err != nil {
		return err
	}
	return m.replace(ctx, s, head, waking)
}

// Rollback gives a sandbox a snapshot's memory and disk. Its id and settings stay.
func (m *Manager) Rollback(ctx context.Context, id, tag string) (Status, error) {
	return m.change(ctx, id, func(s *sandbox) error { return m.rollback(ctx, s, tag) })
}

func (m *Manager) rollback(ctx context.Context, s *sandbox, tag string) error {
	tagged, err := m.parts.Snapshots.Acquire(s.asOwner(ctx), tag)
	if err != nil {
		return err
	}
	defer m.parts.Snapshots.Release(ctx, tagged.Hold())
	waiting, done := s.untilKilled(ctx)
	manifest, err := m.parts.Restorable(waiting, tagged, 0)
	if done(); err == nil {
		err = m.replace(ctx, s, manifest, rollingBack)
	}
	if err != nil {
		return err
	}
	var tip int
	if m.hasTag(ctx, s, tag) {
		timeline, _ := s.history.Read() // one that cannot be read is not written either
		tip = timeline.TipAt(tag)
	}
	s.history.Rewind(tip)
	return nil
}

type transition int

const (
	spawning transition = iota
	waking
	rollingBack
	restarting
)

// replace starts a new instance from a held snapshot, and switches to it in one
// transaction. On failure the sandbox is as it was. It releases the hold.
func (m *Manager) replace(ctx context.Context, s *sandbox, manifest *snapshot.Manifest, how transition) error {
	defer m.parts.Snapshots.Release(ctx, manifest.Hold())
	// In this order, so that a sandbox that cannot be fetched stays stored.
	if err := m.fetchIfAway(ctx, s); err != nil {
		return err
	} else if err := m.claim(ctx, s); err != nil {
		return err
	}
	defer s.settleSeat()
	old, oldInstance := s.current()
	record := old
	record.Warning = ""
	record.VCPUs, record.MemoryMiB = manifest.Machine.VCPUs, manifest.Machine.MemoryMiB
	if err := m.seatFor(ctx, s, record); err != nil {
		return err
	}
	defer m.pool.refill()
	s.setLeaving(true)
	defer s.setLeaving(false)

	if how != waking {
		record.Epoch++
	}
	if how == rollingBack || (how == restarting && !manifest.DiskSynced) {
		record.Rollbacks++
	}
	inst, err := m.start(ctx, &record, manifest, m.origins(ctx, manifest, how == restarting, record.Limits), how)
	if err != nil {
		return err
	}
	if record.PastDenials = m.lastDenials(ctx, old); old.State != Running {
		record.restartClock()
	}
	release, err := m.save(ctx, s, record, inst)
	if err != nil {
		return errors.Join(err, inst.Destroy(ctx, err))
	}
	if how == waking && s.parked != nil {
		s.parked.Unpark(inst.Guest)
		s.parked = nil
	}
	s.endCalls(oldInstance, errdefs.RolledBack.Errorf("sandbox %s was rolled back or restarted while the call ran", old.ID))
	m.retireQuietly(ctx, old, release)
	return nil
}
