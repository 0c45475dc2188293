package sandbox

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/history"
	"github.com/forkd/forkd/core/once"
	"github.com/forkd/forkd/core/snapshot"
)

// Adopt gives a sandbox another's memory and disk, and then kills that one. Its id and settings stay.
func (m *Manager) Adopt(ctx context.Context, id, from string) (Status, error) {
	s, err := m.find(ctx, id)
	if err != nil {
		return Status{}, err
	}
	job := uint64(once.Of(ctx))
	if _, done := s.history.Recent(job); !done {
		if err := m.become(ctx, s, from, job); err != nil {
			return Status{}, err
		}
	}
	if err := m.Kill(context.WithoutCancel(ctx), from); err != nil && !errors.Is(err, errdefs.NotFound) {
		return Status{}, err
	}
	return s.status(), nil
}

// become holds one sandbox's change at a time, so two that adopt each other cannot deadlock.
func (m *Manager) become(ctx context.Context, s *sandbox, from string, job uint64) error {
	record, _ := s.current()
	began := time.Now()
	var present *snapshot.Manifest
	_, err := m.change(ctx, from, func(source *sandbox) (err error) {
		if source == s {
			return errdefs.Invalid.Errorf("sandbox %s cannot adopt itself", from)
		} else if other, _ := source.current(); other.Tenant != record.Tenant {
			return errdefs.Invalid.Errorf("the sandboxes %s and %s belong to different tenants", record.ID, from)
		}
		present, err = m.takePresent(ctx, source, false)
		return err
	})
	if err != nil {
		return err
	}
	defer m.parts.Snapshots.Release(ctx, present.Hold())
	index, err := m.beginStep(ctx, s, history.Entry{Kind: history.Adopt, Text: from, Job: job})
	if err != nil {
		return err
	}
	_, err = m.change(ctx, record.ID, func(s *sandbox) error {
		m.parts.Snapshots.Retain(present.Hold())
		return m.replace(ctx, s, present, rollingBack)
	})
	outcome := history.Outcome{ExitCode: new(0), Duration: time.Since(began)}
	if err != nil {
		outcome.ExitCode, outcome.Error = nil, err.Error()
	}
	s.history.End(index, outcome)
	return err
}

// restrain gives children that may be thrown away no means to leave a trace. A spec can give some back.
func (r *Record) restrain() {
	r.Tentative, r.Checkpoints = true, 0
	r.Network.Allow = []string{}
	r.Volumes = slices.Clone(r.Volumes)
	for i := range r.Volumes {
		r.Volumes[i].ReadOnly = true
	}
}
