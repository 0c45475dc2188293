package sandbox

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/vm/admission"
)

// Pause puts a sandbox on disk and ends its VM. Calls in flight carry on when it wakes.
func (m *Manager) Pause(ctx context.Context, id string) (Status, error) {
	return m.Operate(ctx, id, func(ctx context.Context, op *Operation) error { return op.Pause(ctx, func(*Record) {}) })
}

// Pause stores an edit with the new state, so that nobody sees one without the other. It does nothing if the sandbox is paused already.
func (op *Operation) Pause(ctx context.Context, edit func(*Record)) error {
	m := op.m
	running, inst := op.current()
	if running.State == Paused {
		return nil
	}
	op.setLeaving(true)
	c, err := op.capture(ctx, snapshot.BranchOptions{Hold: true, Flushed: op.flush(ctx)})
	if err != nil {
		return err
	}
	ctx = context.WithoutCancel(ctx)
	defer c.close(ctx, nil)
	manifest, err := c.branch.Commit(ctx, c.captured)
	if err != nil {
		return errors.Join(err, inst.Resume(ctx))
	}
	defer m.Snapshots.Release(ctx, manifest.Ref())
	denials, summary := m.lastDenials(ctx, running), m.Snapshots.Summarize(manifest)
	old, err := op.commit(nil, func(record *Record) {
		record.State, record.Instance, record.Mapped, record.Head, record.PastDenials = Paused, "", nil, manifest.Ref(), denials
		if record.Warning = summary.Warning; summary.Unusable != nil {
			record.Warning = "it cannot be woken: " + summary.Unusable.Error()
		}
		edit(record)
	})
	if err != nil {
		return errors.Join(err, inst.Resume(ctx))
	}
	op.parked = inst.Park()
	inst.Detach(errors.New("it was paused"))
	_ = op.retire(ctx, old) // the pause has succeeded
	return nil
}

// ResumeOptions say how to wake a sandbox.
type ResumeOptions struct {
	// Wait is how long to queue for capacity, or nil for the sandbox's own.
	Wait *time.Duration
	// Boot restarts it from its disk, and drops its memory.
	Boot bool
}

// Resume wakes a paused sandbox. One that runs is left alone, so calls that come together wake it once.
func (m *Manager) Resume(ctx context.Context, id string, options ResumeOptions) (Status, error) {
	s, err := m.Find(ctx, id)
	if err == nil {
		err = s.awake(ctx, options, func() {})
	}
	if err != nil {
		return Status{}, err
	}
	return s.Status(), nil
}

var errAsleep = errors.New("the sandbox needs a reservation")

// awake calls then inside an operation, on a sandbox that it has woken if need be. It waits for capacity outside any operation.
func (s *Sandbox) awake(ctx context.Context, options ResumeOptions, then func()) error {
	ctx, stop := ctxutil.Either(ctx, s.life)
	defer stop()
	if err := s.waking.Acquire(ctx); err != nil { // one reservation serves all who want it awake
		return err
	}
	defer s.waking.Release()
	var reservation *admission.Reservation
	wake := func(ctx context.Context, op *Operation) (err error) {
		switch record := op.Record(); {
		case record.State == Failed:
			return failedError(record)
		case record.State == Paused && reservation == nil:
			return errAsleep
		case record.State == Paused:
			reservation.Retain()
			op.reservation = reservation
			err = op.wake(ctx, options.Boot)
		}
		if op.setLeaving(false); err == nil {
			then()
		}
		return err
	}
	if err := s.Operate(ctx, wake); !errors.Is(err, errAsleep) {
		return err
	}
	record := s.Record()
	granted, err := s.m.Launcher.Admit(ctx, admission.Request{Owner: record.Tenant, Count: 1, Each: record.Use(), Wait: *cmp.Or(options.Wait, &record.Wait)})
	if err != nil {
		return err
	}
	reservation = granted[0]
	defer reservation.Release()
	return s.Operate(ctx, wake)
}

func (op *Operation) wake(ctx context.Context, boot bool) error {
	if boot {
		return op.restart(ctx)
	}
	head, err := op.head(ctx)
	if err != nil {
		return err
	}
	defer op.m.Snapshots.Release(ctx, head.Ref())
	return op.replace(ctx, head, waking)
}
