package sandbox

import (
	"context"
	"log/slog"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
)

// Operation has a sandbox's VM to itself: to capture it, replace it or end it. One runs at a time, and it may wait for the guest.
// Its context ends when the sandbox is killed. The record can be edited meanwhile, so an operation changes it through commit.
type Operation struct {
	*Sandbox
	// reservation is for the VMs that it starts.
	reservation *admission.Reservation
}

// Operate runs one operation on a sandbox, and returns how that left it.
func (m *Manager) Operate(ctx context.Context, id string, work func(context.Context, *Operation) error) (Status, error) {
	s, err := m.Find(ctx, id)
	if err == nil {
		err = s.Operate(ctx, work)
	}
	if err != nil {
		return Status{}, err
	}
	return s.Status(), nil
}

// Operate waits for the operation that is under way, and then runs one.
func (s *Sandbox) Operate(ctx context.Context, work func(context.Context, *Operation) error) error {
	ctx, stop := ctxutil.Either(ctx, s.life)
	defer stop()
	op, err := s.begin(ctx)
	if err != nil {
		return err
	}
	defer op.finish()
	if err = work(ctx, op); err != nil && s.WasKilled() { // which explains whatever else went wrong
		return context.Cause(s.life)
	}
	return err
}

func (s *Sandbox) begin(ctx context.Context) (*Operation, error) {
	if err := s.operating.Acquire(ctx); err != nil {
		return nil, err
	} else if err := context.Cause(s.life); err != nil {
		s.operating.Release()
		return nil, err
	}
	op := &Operation{Sandbox: s}
	op.failIfDead()
	return op, nil
}

func (op *Operation) finish() {
	op.failIfDead()
	if op.reservation != nil {
		op.reservation.Release()
	}
	op.setLeaving(false)
	op.operating.Release()
}

// settle waits for the operation that is under way. A VM that has died is on record as failed afterwards.
func (s *Sandbox) settle(ctx context.Context) error {
	return s.Operate(ctx, func(context.Context, *Operation) error { return nil })
}

// commit applies an edit to the record as it is now, and makes inst the VM, in one transaction. It returns the record as it was.
// The caller releases that one's references. Only a kill or a move stops it: a daemon that is stopping waits for it.
func (op *Operation) commit(inst *vm.Instance, edit func(*Record)) (old Record, err error) {
	_ = op.editing.Acquire(context.Background())
	defer op.editing.Release()
	if old = op.Record(); op.removed {
		return old, context.Cause(op.life)
	}
	record := old
	edit(&record)
	return old, (&Editor{op.Sandbox}).save(record, inst)
}

// retire removes an old record's VM, if it has one, and only then releases what that was using. A failure is retried.
func (s *Sandbox) retire(ctx context.Context, old Record) error {
	refs := append(old.Refs(), s.pinned...)
	s.pinned = nil
	release := func() { s.m.Snapshots.Release(ctx, refs...) }
	if old.Instance == "" {
		release()
		return nil
	}
	return s.m.Launcher.Remove(ctx, old.Instance, release)
}

// endCalls fails all calls to the guest with cause.
func (op *Operation) endCalls(inst *vm.Instance, cause error) {
	if inst != nil {
		inst.Abandon(cause)
	}
	if op.parked != nil {
		op.parked.Evict(cause)
		op.parked = nil
	}
}

func (op *Operation) failIfDead() {
	if _, inst := op.current(); inst != nil && inst.Death() != nil {
		op.Fail(inst.Death().Reason)
	}
}

// Fail stops the VM of a running sandbox, and keeps its disk for a restart.
func (op *Operation) Fail(reason string) {
	ctx, m := context.Background(), op.m
	old, inst := op.current()
	if old.State != Running || op.life.Err() != nil {
		return
	}
	slog.Warn("a sandbox has failed", "sandbox", op.ID, "reason", reason)
	denials := m.lastDenials(ctx, old)
	op.endCalls(inst, errdefs.Conflict.Errorf("%s", reason))
	_ = m.Launcher.Halt(ctx, old.Instance) // which is retried
	_ = op.LockRecord(ctx, func(e *Editor) error {
		record := op.Record()
		record.State, record.Reason, record.PastDenials = Failed, reason, denials
		if err := m.records.Put(record); err != nil { // the next daemon finds the VM gone, and comes to the same
			slog.Error("recording a sandbox's failure", "sandbox", op.ID, "error", err)
		}
		e.set(record, nil)
		return nil
	})
}
