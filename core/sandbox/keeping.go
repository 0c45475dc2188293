package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"reflect"

	"github.com/forkd/forkd/core/errdefs"
)

// Ownership is what a cluster may believe of a paused sandbox. Unless it is empty, another node may have
// taken the sandbox over, so nothing about it changes before it has been claimed.
type Ownership string

// The values of Keeping.
const (
	// Offered is on record before the cluster is told, and Stored once that has answered.
	Offered Ownership = "offered"
	Stored  Ownership = "stored"
)

// claim makes the sandbox this node's alone. It needs change.
func (m *Manager) claim(ctx context.Context, s *sandbox) error {
	record, _ := s.current()
	if record.Keeping == "" {
		return nil
	} else if m.parts.Fleet == nil {
		return errdefs.Conflict.Errorf("sandbox %s was stored in a cluster, where it may be running: only a node of that can change it", record.ID)
	}
	if err := m.leaveIfGone(ctx, s, m.parts.Fleet.Claim(ctx, record.ID)); err != nil {
		return err
	}
	return m.setKeeping(s, "")
}

func (m *Manager) setKeeping(s *sandbox, keeping Ownership) error {
	record, inst := s.current()
	record.Keeping = keeping
	err := m.records.Put(record)
	if err == nil {
		m.set(s, record, inst)
	}
	return err
}

// leaveIfGone passes on the fleet's answer, and drops this node's copy if that says it is stale. It needs change.
func (m *Manager) leaveIfGone(ctx context.Context, s *sandbox, answer error) error {
	if errors.Is(answer, ErrMoved) || errors.Is(answer, errdefs.NotFound) {
		return errors.Join(answer, m.remove(ctx, s, answer))
	}
	return answer
}

// Recheck drops the copy of a stored sandbox that is no longer this node's.
func (m *Manager) Recheck(ctx context.Context, id string) error {
	_, err := m.change(ctx, id, func(s *sandbox) error {
		if record, _ := s.current(); record.Keeping == "" {
			return nil
		}
		return m.leaveIfGone(ctx, s, m.parts.Fleet.Confirm(ctx, id))
	})
	return err
}

// Store puts a paused sandbox into the cluster's store. It can be woken meanwhile, and is then left alone.
func (m *Manager) Store(ctx context.Context, id string) error {
	s, err := m.find(ctx, id)
	if err != nil {
		return err
	}
	s.storing.Lock()
	defer s.storing.Unlock()
	record, _ := s.current()
	if record.State != Paused || record.IsPinned() {
		return nil
	}
	offer, err := m.send(ctx, s, record)
	if err == nil {
		_, err = m.change(ctx, id, func(s *sandbox) error {
			if now, _ := s.current(); !reflect.DeepEqual(now, record) {
				return nil
			}
			return offer()
		})
	}
	return err
}

// send returns the last step, which needs change and a record that is still the same.
func (m *Manager) send(ctx context.Context, s *sandbox, record Record) (offer func() error, err error) {
	parcel, err := m.wrap(ctx, record)
	if err != nil {
		return nil, err
	}
	sent, err := m.parts.Fleet.Send(ctx, parcel)
	return func() error {
		// The cluster has a record before any offer, so that a missing one can only mean a kill.
		if record.Keeping == "" {
			if err := m.parts.Fleet.Enrol(ctx, record); err != nil {
				return err
			} else if err := m.setKeeping(s, Offered); err != nil {
				return err
			}
		}
		if err := m.leaveIfGone(ctx, s, m.parts.Fleet.Offer(ctx, record, sent)); err != nil {
			return err
		}
		return m.setKeeping(s, Stored)
	}, err
}

// storePaused follows a pause, which has succeeded whatever becomes of this. The cluster tries again later.
func (m *Manager) storePaused(ctx context.Context, status Status) Status {
	if m.parts.Fleet == nil || status.Keeping == Stored {
		return status
	} else if err := m.Store(ctx, status.ID); err != nil {
		slog.Warn("a paused sandbox is only on this node for now", "sandbox", status.ID, "error", err)
	} else if stored, err := m.Get(ctx, status.ID); err == nil {
		return stored
	}
	return status
}

// Evacuate pauses and stores a sandbox, and drops it once handOver has made it another node's. Nothing wakes it in between.
func (m *Manager) Evacuate(ctx context.Context, id string, handOver func() error) error {
	s, err := m.find(ctx, id)
	if err != nil {
		return err
	}
	s.storing.Lock()
	defer s.storing.Unlock()
	_, err = m.change(ctx, id, func(s *sandbox) error {
		if err := m.pause(ctx, s); err != nil {
			return err
		}
		record, _ := s.current()
		offer, err := m.send(ctx, s, record)
		if err == nil {
			err = offer()
		}
		if err == nil {
			err = handOver()
		}
		if err != nil {
			return err
		}
		return m.remove(ctx, s, Moved(id))
	})
	return err
}
