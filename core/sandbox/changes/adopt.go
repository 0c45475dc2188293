package changes

import (
	"context"
	"errors"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/tenant/idempotency"
)

// Adopt gives a sandbox another's memory and disk, and then kills that one. Its id and settings stay.
func (svc *Service) Adopt(ctx context.Context, id, from string) (sandbox.Status, error) {
	s, err := svc.m.Find(ctx, id)
	if err != nil {
		return sandbox.Status{}, err
	}
	job := uint64(idempotency.Of(ctx))
	if _, done := svc.history.Of(s).Recent(job); !done {
		if err := svc.become(ctx, s, from, job); err != nil {
			return sandbox.Status{}, err
		}
	}
	if err := svc.m.Kill(context.WithoutCancel(ctx), from); err != nil && !errors.Is(err, errdefs.NotFound) {
		return sandbox.Status{}, err
	}
	return s.Status(), nil
}

// become operates on one sandbox at a time, so two that adopt each other cannot deadlock.
func (svc *Service) become(ctx context.Context, s *sandbox.Sandbox, from string, job uint64) error {
	_, source, err := svc.m.FindPair(ctx, s.ID, from)
	if err != nil {
		return err
	} else if source == s {
		return errdefs.Invalid.Errorf("sandbox %s cannot adopt itself", from)
	} else if svc.goesWith(s, from) {
		return errdefs.Invalid.Errorf("sandbox %s cannot adopt %s: it was forked from inside that, and would be killed with it", s.ID, from)
	}
	present, err := presentOf(ctx, source)
	if err != nil {
		return err
	}
	defer svc.m.Snapshots.Release(ctx, present.Ref())
	return svc.history.Step(ctx, s, history.Entry{Kind: history.Adopt, Text: from, Job: job}, func() error {
		return s.Operate(ctx, func(ctx context.Context, op *sandbox.Operation) error { return op.Replace(ctx, present) })
	})
}

// goesWith reports whether a sandbox is killed when another is.
func (svc *Service) goesWith(s *sandbox.Sandbox, other string) bool {
	for ; s != nil && s.Record().Family.Head != ""; s = svc.m.Lookup(s.Record().ForkedFrom) {
		if s.Record().IsChildOf(other) {
			return true
		}
	}
	return false
}
