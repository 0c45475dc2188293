package sandbox

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
)

// BranchSpec says how to save a sandbox under a tag.
type BranchSpec struct {
	// Tag is made up if it is empty.
	Tag    string
	Labels map[string]string
	// TTL is 0 for a snapshot that stays until it is deleted.
	TTL  time.Duration
	Full bool
	// Replace takes the tag from a snapshot that has it.
	Replace bool
	// Background returns once the source runs again, with a snapshot that is still being written.
	Background bool
	// ParentTag, if set, must be the tag that the sandbox was spawned from.
	ParentTag string
}

// Branch saves a sandbox as a durable snapshot. The sandbox carries on as it was.
func (m *Manager) Branch(ctx context.Context, id string, spec BranchSpec) (snapshot.Summary, error) {
	naming := snapshot.Naming{Tag: spec.Tag, Labels: spec.Labels, BranchedFrom: id, Replace: spec.Replace}
	if spec.TTL > 0 {
		naming.ExpiresAt = time.Now().UTC().Add(spec.TTL)
	}
	s, err := m.lock(ctx, id)
	if err != nil {
		return snapshot.Summary{}, err
	}
	unlock := s.change.Unlock
	defer func() { unlock() }()
	record, _ := s.current()
	if naming.Tag == "" {
		naming.Tag = ident.New(fmt.Sprintf("branch-%s-%d", id, time.Now().Unix()))
	}
	if spec.ParentTag != "" && spec.ParentTag != record.SnapshotTag {
		return snapshot.Summary{}, errdefs.Invalid.Errorf("parent_tag is %.80q, and sandbox %s was spawned from %q", spec.ParentTag, id, record.SnapshotTag)
	}
	tip := s.history.Tip()
	mark := func(summary snapshot.Summary, err error) (snapshot.Summary, error) {
		if err == nil {
			s.history.Mark(naming.Tag, tip)
			s.history.Sync()
		}
		return summary, err
	}
	if record.State == Paused {
		return mark(m.branchPaused(ctx, s, naming, spec.Full))
	}

	b, err := m.beginBranch(ctx, s, snapshot.BranchOptions{Naming: naming, Full: spec.Full, Flushed: s.flush(ctx)})
	if err != nil {
		return snapshot.Summary{}, err
	}
	// From here on it is seen through, whatever becomes of the caller.
	ctx = context.WithoutCancel(ctx)
	finish := func(keepFailure bool) (snapshot.Summary, error) {
		manifest, err := m.finishBranch(ctx, s, b, keepFailure)
		if err != nil {
			return snapshot.Summary{}, err
		}
		defer m.parts.Snapshots.Release(ctx, manifest.Hold())
		return mark(m.parts.Snapshots.Summarize(manifest), nil)
	}
	if !spec.Background || m.parts.Fleet != nil { // no other node would know that it is being written
		return finish(false)
	}
	unlock = func() {}
	go func() {
		defer s.change.Unlock()
		if _, err := finish(true); err != nil {
			slog.Warn("a branch has failed", "sandbox", id, "tag", naming.Tag, "error", err)
		}
	}()
	return b.Summary(), nil
}

// branchPaused names what is on disk already, and leaves the sandbox asleep.
func (m *Manager) branchPaused(ctx context.Context, s *sandbox, naming snapshot.Naming, full bool) (snapshot.Summary, error) {
	head, err := m.takeHead(ctx, s)
	if err != nil {
		return snapshot.Summary{}, err
	}
	defer m.parts.Snapshots.Release(ctx, head.Hold())
	summary, err := m.parts.Snapshots.Name(s.asOwner(ctx), head, naming, full)
	if record, _ := s.current(); err == nil {
		record.Branches++
		m.set(s, record, nil) // the count is stored with the next change
	}
	return summary, err
}

// takePresent returns a held snapshot of the sandbox as it is now, which need not be durable.
func (m *Manager) takePresent(ctx context.Context, s *sandbox, flushed bool) (*snapshot.Manifest, error) {
	record, _ := s.current()
	if record.State == Paused {
		return m.takeHead(ctx, s)
	}
	b, err := m.beginBranch(ctx, s, snapshot.BranchOptions{Naming: snapshot.Naming{BranchedFrom: record.ID}, Flushed: flushed && s.flush(ctx)})
	if err != nil {
		return nil, err
	}
	return m.finishBranch(context.WithoutCancel(ctx), s, b, false)
}

// flush has a running guest write out its files, and reports whether it did. It needs change.
func (s *sandbox) flush(ctx context.Context) bool {
	ctx, done := s.untilKilled(ctx)
	defer done()
	_, inst := s.current()
	return inst != nil && inst.Flush(ctx)
}

// beginBranch captures a running sandbox. Close it, or end it with finishBranch.
func (m *Manager) beginBranch(ctx context.Context, s *sandbox, options snapshot.BranchOptions) (*snapshot.Branch, error) {
	record, inst := s.current()
	if inst == nil {
		return nil, failedError(record)
	} else if err := context.Cause(ctx); err != nil { // or a flush that the caller has cut short would pass for the guest's fault
		return nil, err
	}
	resumeVolumes, err := m.parts.Volumes.Drain(ctx, record.ID)
	if err != nil {
		return nil, err
	}
	defer resumeVolumes()
	done, err := m.branching.Acquire(ctx, record.Tenant)
	if err != nil {
		return nil, err
	}
	options.Env, options.Platform = record.plainEnv(), record.Platform
	b, err := m.parts.Snapshots.BeginBranch(s.asOwner(ctx), inst, record.Head.Snapshot, options)
	if err != nil {
		done()
		return nil, err
	}
	b.AfterClose = done
	return b, nil
}

// finishBranch commits the branch, makes it the sandbox's head, and returns it held.
func (m *Manager) finishBranch(ctx context.Context, s *sandbox, b *snapshot.Branch, keepFailure bool) (*snapshot.Manifest, error) {
	manifest, err := b.Commit(ctx)
	var listed error
	if keepFailure {
		listed = err
	}
	defer b.Close(ctx, listed)
	if err != nil {
		return nil, err
	}
	record, inst := s.current()
	record.Head = manifest.Hold()
	record.Branches++
	release, err := m.save(ctx, s, record, inst)
	if err == nil {
		// If this fails, the disk still reads from the old head, which then stays held.
		if err = b.Advance(ctx, manifest); err == nil {
			release()
		}
	}
	if err != nil { // the snapshot is whole, and the next capture makes up for this
		slog.Warn("moving a sandbox on to its branch", "sandbox", record.ID, "error", err)
	}
	return manifest, nil
}

// Branching returns how many captures are being written, and how many may be at once.
func (m *Manager) Branching() (inFlight, limit int) { return m.branching.Load() }
