package sandbox

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox/history"
)

// beginStep records a step, after its checkpoint if the sandbox takes those. A call that is sent again is the step that it was.
func (m *Manager) beginStep(ctx context.Context, s *sandbox, entry history.Entry) (index int, err error) {
	if index, _ := s.history.Recent(entry.Job); index != 0 {
		return index, nil
	}
	record, _ := s.current()
	if record.Checkpoints == 0 {
		entry.Index = s.history.Reserve()
		s.history.Begin(entry)
		return entry.Index, nil
	}
	_, err = m.change(ctx, record.ID, func(s *sandbox) error {
		entry.Index = s.history.Reserve()
		if entry.Checkpoint, err = m.checkpoint(ctx, s, entry.Index); err == nil {
			s.history.Begin(entry)
			m.thinCheckpoints(ctx, s)
		}
		return err
	})
	return entry.Index, err
}

// asStep records what forkd itself does to a guest.
func (m *Manager) asStep(ctx context.Context, s *sandbox, entry history.Entry, act func() error) error {
	index, err := m.beginStep(ctx, s, entry)
	if err != nil {
		return err
	}
	began, outcome := time.Now(), history.Outcome{ExitCode: new(0)}
	if err = act(); err != nil {
		outcome.ExitCode, outcome.Error = nil, err.Error()
	}
	outcome.Duration = time.Since(began)
	s.history.End(index, outcome)
	return err
}

// runStep is visit for a command or code whose caller waits for its end.
func (m *Manager) runStep(ctx context.Context, id string, entry history.Entry, run func(*guest.Client, Record, guest.Sink) (*wire.Exit, error)) (*Outcome, error) {
	outcome := &Outcome{Output: guest.Capture{Limit: m.parts.Limits.OutputBytes}}
	return outcome, m.visitSandbox(ctx, id, func(s *sandbox, client *guest.Client, record Record) error {
		index, err := m.beginStep(ctx, s, entry)
		if err != nil {
			return err
		}
		began := time.Now()
		if outcome.Exit, err = run(client, record, outcome.Output.Sink()); err != nil {
			if _, ended := s.history.Recent(entry.Job); !ended {
				s.history.End(index, history.Outcome{Error: err.Error(), Duration: time.Since(began)})
			}
			return err
		}
		outcome.refuseCutResult()
		s.history.End(index, outcomeOf(outcome.Exit, outcome.Output.Bytes(wire.Stream_STREAM_ERROR)))
		return nil
	})
}

func outcomeOf(exit *wire.Exit, raised []byte) history.Outcome {
	return history.Outcome{
		ExitCode: new(guest.ExitCode(exit)), TimedOut: exit.GetTimedOut(), Duration: time.Duration(exit.GetDurationMicros()) * time.Microsecond,
		Error: cmp.Or(exit.GetFailure(), string(raised[:min(len(raised), history.MaxText+1)])),
	}
}

// noteExit records the end of a process, which only those who ask about it see.
func (s *sandbox) noteExit(job uint64, exit *wire.Exit) {
	if index, ended := s.history.Recent(job); exit != nil && index != 0 && !ended {
		s.history.End(index, outcomeOf(exit, nil))
	}
}

// History returns a sandbox's steps, the oldest first, with the checkpoints and branches that still exist. It does not wake it.
func (m *Manager) History(ctx context.Context, id string) ([]history.Entry, error) {
	s, err := m.find(ctx, id)
	if err != nil {
		return nil, err
	}
	timeline, err := s.history.Read()
	if err != nil {
		return nil, err
	}
	s.askForExits(ctx, timeline)
	isGone := func(tag string) bool { return !m.hasTag(ctx, s, tag) }
	for i := range timeline.Entries {
		entry := &timeline.Entries[i]
		if entry.Branches = slices.DeleteFunc(entry.Branches, isGone); isGone(entry.Checkpoint) {
			entry.Checkpoint = ""
		}
	}
	return timeline.Entries, nil
}

// hasTag reports whether a tag names a snapshot of the sandbox.
func (m *Manager) hasTag(ctx context.Context, s *sandbox, tag string) bool {
	record, _ := s.current()
	found := m.parts.Snapshots.Peek(s.asOwner(ctx), tag)
	return found != nil && found.BranchedFrom == record.ID
}

// askForExits completes the steps of processes that ended while nobody was reading.
func (s *sandbox) askForExits(ctx context.Context, timeline history.Timeline) {
	open := map[uint64]*history.Entry{}
	for _, entry := range timeline.Line() {
		if entry.Process && entry.Outcome == nil {
			open[entry.Job] = entry
		}
	}
	_, inst := s.current()
	if inst == nil || len(open) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, busyTimeout)
	defer cancel()
	processes, _ := inst.Guest.Processes(ctx) // the rest of the history does not depend on the guest
	for _, process := range processes {
		if entry := open[process.GetJob()]; entry != nil && entry.Outcome == nil && process.GetExit() != nil {
			entry.Outcome = new(outcomeOf(process.GetExit(), nil))
			s.history.End(entry.Index, *entry.Outcome)
		}
	}
}

// sweepHistories removes the logs, outboxes and checkpoints of sandboxes that are not on record.
func (m *Manager) sweepHistories(ctx context.Context, records []Record) (err error) {
	known := map[string]bool{}
	for _, record := range records {
		known[record.ID] = true
	}
	for _, dir := range []string{m.parts.HistoryDir, m.parts.OutboxDir} {
		names, failure := fsutil.Names(dir)
		err = errors.Join(err, failure)
		for _, name := range names {
			if !known[name] {
				err = errors.Join(err, os.RemoveAll(filepath.Join(dir, name)))
			}
		}
	}
	return errors.Join(err, m.parts.Snapshots.DeleteCheckpoints(ctx, func(sandbox, _ string) bool { return !known[sandbox] }))
}
