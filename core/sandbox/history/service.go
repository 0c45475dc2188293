package history

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"slices"
	"time"

	"github.com/forkd/forkd/core/sandbox"
)

// Service keeps each sandbox's log and checkpoints.
type Service struct {
	m    *sandbox.Manager
	dir  string
	logs sandbox.Attachment[Log]
}

// New keeps a log in dir for each sandbox that has run anything.
func New(m *sandbox.Manager, dir string) *Service {
	svc := &Service{m: m, dir: dir}
	svc.logs.New = func(s *sandbox.Sandbox) *Log { return At(svc.Path(s.ID)) }
	m.Register(sandbox.Hooks{
		Recovered: svc.sweep, Changed: svc.changed, Branching: svc.branching, RolledBack: svc.rolledBack, Removed: svc.erase,
		Forking: func(source *sandbox.Sandbox, child *sandbox.Record) { child.ForkedAfter = svc.Of(source).Tip() },
	})
	return svc
}

// Path is the file of a sandbox's log.
func (svc *Service) Path(id string) string { return filepath.Join(svc.dir, id) }

// Of returns a sandbox's log.
func (svc *Service) Of(s *sandbox.Sandbox) *Log { return svc.logs.Of(s) }

func (svc *Service) changed(s *sandbox.Sandbox, before sandbox.Record) {
	record := s.Record()
	if before.State == sandbox.Running && record.State == sandbox.Paused {
		svc.Of(s).Sync()
	}
	if record.Checkpoints < before.Checkpoints {
		svc.thin(s.AsOwner(context.Background()), s)
	}
}

func (svc *Service) branching(s *sandbox.Sandbox, tag string) (saved func()) {
	log := svc.Of(s)
	tip := log.Tip()
	return func() {
		log.Mark(tag, tip)
		log.Sync()
	}
}

func (svc *Service) rolledBack(ctx context.Context, s *sandbox.Sandbox, tag string) {
	var tip int
	if svc.hasTag(ctx, s, tag) {
		timeline, _ := svc.Of(s).Read() // one that cannot be read is not written either
		tip = timeline.TipAt(tag)
	}
	svc.Of(s).Rewind(tip)
}

func (svc *Service) erase(ctx context.Context, s *sandbox.Sandbox) error {
	err := svc.Of(s).Erase()
	if s.Record().Checkpoints > 0 {
		err = errors.Join(err, svc.m.Snapshots.DiscardCheckpoints(ctx, s.ID))
	}
	return err
}

// sweep removes the logs and checkpoints of sandboxes that are gone.
func (svc *Service) sweep(ctx context.Context) {
	err := svc.m.Snapshots.DeleteCheckpoints(ctx, func(owner, _ string) bool { return !svc.m.Has(owner) })
	if err = errors.Join(err, svc.m.SweepDir(svc.dir)); err != nil {
		slog.Warn("removing the history of sandboxes that are gone", "error", err)
	}
}

// List returns a sandbox's steps, the oldest first, with the checkpoints and branches that still exist. It does not wake it.
func (svc *Service) List(ctx context.Context, id string) ([]Entry, error) {
	s, err := svc.m.Find(ctx, id)
	if err != nil {
		return nil, err
	}
	timeline, err := svc.Of(s).Read()
	if err != nil {
		return nil, err
	}
	svc.askForExits(ctx, s, timeline)
	isGone := func(tag string) bool { return !svc.hasTag(ctx, s, tag) }
	for i := range timeline.Entries {
		entry := &timeline.Entries[i]
		if entry.Branches = slices.DeleteFunc(entry.Branches, isGone); isGone(entry.Checkpoint) {
			entry.Checkpoint = ""
		}
	}
	return timeline.Entries, nil
}

// hasTag reports whether a tag names a snapshot of the sandbox.
func (svc *Service) hasTag(ctx context.Context, s *sandbox.Sandbox, tag string) bool {
	record := s.Record()
	found := svc.m.Snapshots.Peek(s.AsOwner(ctx), tag)
	return found != nil && found.BranchedFrom == record.ID
}

// guestTimeout is how long a guest may take to list its processes.
const guestTimeout = 10 * time.Second

// askForExits completes the steps of processes that ended while nobody was reading.
func (svc *Service) askForExits(ctx context.Context, s *sandbox.Sandbox, timeline Timeline) {
	open := map[uint64]*Entry{}
	for _, entry := range timeline.Line() {
		if entry.Process && entry.Outcome == nil {
			open[entry.Job] = entry
		}
	}
	client := s.Guest()
	if client == nil || len(open) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, guestTimeout)
	defer cancel()
	processes, _ := client.Processes(ctx) // the rest of the history does not depend on the guest
	for _, process := range processes {
		if entry := open[process.GetJob()]; entry != nil && entry.Outcome == nil && process.GetExit() != nil {
			entry.Outcome = new(OutcomeOf(process.GetExit(), nil))
			svc.Of(s).End(entry.Index, *entry.Outcome)
		}
	}
}
