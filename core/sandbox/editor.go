package sandbox

import (
	"context"
	"time"

	"github.com/forkd/forkd/core/tenant/event"
	"github.com/forkd/forkd/core/vm"
)

// Editor has a sandbox's record locked. It may wait for the store and the plugins, and never for a guest.
// So no guest can delay a kill or a change of settings.
type Editor struct{ *Sandbox }

// LockRecord runs work with the record locked, unless the sandbox's life has ended. Most callers want Edit.
func (s *Sandbox) LockRecord(ctx context.Context, work func(*Editor) error) error {
	if err := s.editing.Acquire(ctx); err != nil {
		return err
	}
	defer s.editing.Release()
	if err := context.Cause(s.life); err != nil {
		return err
	}
	return work(&Editor{s})
}

// Edit stores a change of the record, unless edit returns an error. It does not wake the sandbox, or wait for an Operation.
func (s *Sandbox) Edit(ctx context.Context, edit func(*Record) error) error {
	return s.LockRecord(ctx, func(e *Editor) error {
		if err := e.m.Claim(ctx, e); err != nil {
			return err
		}
		record := s.Record()
		if err := edit(&record); err != nil {
			return err
		}
		return e.Save(ctx, record)
	})
}

// Save stores a record that has the same VM.
func (e *Editor) Save(ctx context.Context, record Record) error {
	old, inst := e.current()
	err := e.save(record, inst)
	if err == nil {
		e.m.Snapshots.Release(ctx, old.Refs()...)
	}
	return err
}

// save stores the record and retains its references. The caller releases the last record's, once no VM uses them.
func (e *Editor) save(record Record, inst *vm.Instance) error {
	if err := e.m.records.Put(record); err != nil {
		return err
	}
	e.m.Snapshots.Retain(record.Refs()...)
	e.set(record, inst)
	return nil
}

// set makes a record and a VM the current ones, and tells all who follow the sandbox.
func (e *Editor) set(record Record, inst *vm.Instance) {
	s := e.Sandbox
	before, old := s.current()
	if old != nil && old != inst {
		old.Retire()
	}
	if old != inst || before.State != record.State {
		s.m.followVolumes(record, inst)
	}
	s.mu.Lock()
	if inst != nil && inst != old {
		s.lastUsed = time.Now()
		inst.OnDeath(func() { _ = s.settle(context.Background()) })
	}
	if before.ID != "" {
		s.m.Events.Publish(event.Changed, record)
	}
	s.m.preemptible.Add(record.preemptibleVMs() - before.preemptibleVMs())
	s.record, s.instance = record, inst
	s.schedule()
	s.mu.Unlock()
	for _, h := range s.m.hooks {
		if h.Changed != nil {
			h.Changed(s, before)
		}
	}
}
