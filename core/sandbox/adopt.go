package sandbox

import (
	"context"
	"errors"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant/idempotency"
)

// Adopt gives a sandbox another's memory and disk, and then kills that one. Its id and settings stay.
func (m *Manager) Adopt(ctx context.Context, id, from string) (Status, error) {
	s, err := m.find(ctx, id)
	if err != nil {
		return Status{}, err
	}
	job := uint64(idempotency.Of(ctx))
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
	if _, source, err := m.findPair(ctx, record.ID, from); err != nil {
		return err
	} else if source == s {
		return errdefs.Invalid.Errorf("sandbox %s cannot adopt itself", from)
	} else if m.goesWith(ctx, record, from) {
		return errdefs.Invalid.Errorf("sandbox %s cannot adopt %s: it was forked from inside that, and would be killed with it", record.ID, from)
	}
	var present *snapshot.Manifest
	_, err := m.change(ctx, from, func(source *sandbox) (err error) {
		present, err = m.takePresent(ctx, source, false)
		return err
	})
	if err != nil {
		return err
	}
	defer m.parts.Snapshots.Release(ctx, present.Hold())
	return m.asStep(ctx, s, history.Entry{Kind: history.Adopt, Text: from, Job: job}, func() error {
		_, err := m.change(ctx, record.ID, func(s *sandbox) error {
			m.parts.Snapshots.Retain(present.Hold())
			return m.replace(ctx, s, present, rollingBack)
		})
		return err
	})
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
